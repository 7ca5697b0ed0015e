"""Shards models as trainers and generators do, and compares their state bit for bit."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def whole_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def with_fsdp(model, blocks):
    mesh = whole_mesh()
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(state, column_keys, row_keys):
    """Cuts the tensors whose keys end so along their last or first dimension. Ties stay."""
    mesh, made = whole_mesh(), {}
    for key, tensor in state.items():
        placement = Shard(0) if key.endswith(row_keys) else Replicate()
        if key.endswith(column_keys):
            placement = Shard(tensor.dim() - 1)
        if tensor.data_ptr() not in made:
            made[tensor.data_ptr()] = distribute_tensor(
                tensor, mesh, [placement], src_data_rank=None
            )
    return {key: made[tensor.data_ptr()] for key, tensor in state.items()}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_bytes(state):
    """With tied tensors once."""
    return sum({local(each).data_ptr(): local(each).nbytes for each in state.values()}.values())


def wiped(state):
    for tensor in state.values():
        local(tensor).detach().fill_(7)
    return state


def assert_same_bits(state, expected):
    assert state.keys() == expected.keys()
    for key, tensor in state.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert (whole.dtype, whole.shape) == (expected[key].dtype, expected[key].shape), key
        own, other = (each.reshape(-1).view(torch.uint8) for each in (whole, expected[key]))
        assert torch.equal(own, other), key
