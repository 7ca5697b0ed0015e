"""Pickles made by release 0.1.0 name this module."""

from tdserve._handles._remote import RemoteTensorDict, UpdatedRows, group_by

__all__ = ["RemoteTensorDict", "UpdatedRows", "group_by"]
