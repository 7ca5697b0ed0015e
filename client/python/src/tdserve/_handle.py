"""Pickles made by release 0.1.0 name this module."""

from tdserve._handles._handle import _restore

__all__ = ["_restore"]
