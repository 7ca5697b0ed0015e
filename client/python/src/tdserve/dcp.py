"""Storage for `torch.distributed.checkpoint` in tdserve's memory.

`Client.publish` and `Client.load` are built on it, and read and write the same versions. Use these
classes where code already calls `dcp.save`, `dcp.async_save` or `dcp.load`, or has its own planner.

Example:
    >>> import torch.distributed.checkpoint as dcp
    >>> saved = dcp.save({"w": torch.ones(2)}, storage_writer=tdserve.dcp.Writer(client, "run"))
    >>> state = {"w": torch.zeros(2)}
    >>> dcp.load(state, storage_reader=tdserve.dcp.Reader(client, "run"))
    >>> state
    {'w': tensor([1., 1.])}
"""

from tdserve._weights._reader import Reader
from tdserve._weights._writer import Writer

__all__ = ["Reader", "Writer"]
