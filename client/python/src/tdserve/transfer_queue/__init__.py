"""Stands in for the `transfer_queue` module as verl calls it, and keeps the data in tdserve.

To make `import transfer_queue` find it, in every process:

    export PYTHONPATH=$(python -m tdserve.transfer_queue):$PYTHONPATH
    export TDSERVE_ADDRESS=HOST:PORT

The examples in this package assume `import asyncio, torch, tdserve.transfer_queue as tq`,
`from tensordict import TensorDict`, and an empty server at TDSERVE_ADDRESS.

Example:
    >>> meta = tq.kv_put("a", "train", {"reward": torch.tensor(1)}, tag={"status": "success"})
    >>> tq.kv_batch_get(["a"], "train")["reward"]
    tensor([1])
"""

from typing import TYPE_CHECKING, NoReturn

from tdserve.transfer_queue._checkpoints import load_checkpoint, save_checkpoint
from tdserve.transfer_queue._client import TransferQueueClient, get_client
from tdserve.transfer_queue._functions import (
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
)
from tdserve.transfer_queue._meta import BatchMeta, KVBatchMeta
from tdserve.transfer_queue._session import close, get_metrics_endpoint, init

__all__ = [
    "BatchMeta",
    "KVBatchMeta",
    "TransferQueueClient",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(
            f"tdserve.transfer_queue has no {name!r}: it has only the part of TransferQueue that "
            "verl uses. For consumers and samplers, use tdserve's own queues"
        )
