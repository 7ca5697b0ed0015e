"""tdserve as TorchRL's replay buffer and weight sync. Needs `pip install "tdserve[torchrl]"`."""

from tdserve.torchrl._buffer import ReplayBuffer
from tdserve.torchrl._weight_sync import WeightSyncScheme

__all__ = ["ReplayBuffer", "WeightSyncScheme"]
