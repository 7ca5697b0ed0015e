"""Pickles made by release 0.1.0 name this module."""

from tdserve._handles._keys import KeysView

__all__ = ["KeysView"]
