"""Pickles made by release 0.1.0 name this module."""

from tdserve._transport._connection import Connection, Settings

__all__ = ["Connection", "Settings"]
