"""Pickles made by release 0.1.0 name this module."""

from tdserve._transport._credentials import Credentials

__all__ = ["Credentials"]
