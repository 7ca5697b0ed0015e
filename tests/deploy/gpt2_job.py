"""gpt2_job.py FILE: a real model's weights go through the five operations, and come back whole."""

import sys

import torch
from safetensors.torch import load_file

import tdserve


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.numpy().tobytes() == b.numpy().tobytes()


weights = load_file(sys.argv[1])
with tdserve.local_server() as server, tdserve.connect(server.address) as client:
    flat = client.put("gpt2", weights)
    assert list(flat.keys()) == list(weights)

    blocks, rest = flat.unflatten_keys().split_keys([("transformer", "h")])
    assert sorted(blocks.at(("transformer", "h")).keys()) == list("012345")
    embedding = rest.get(("transformer", "wte", "weight"))
    assert same(embedding, weights["transformer.wte.weight"])

    # The vocabulary, by each token's strongest dimension.
    strongest = embedding.argmax(1)
    rows = client.put("tokens", {"row": embedding, "by": strongest}, batch_size=[len(embedding)])
    values, groups = rows.group_by("by")
    assert same(values, strongest.unique())
    for value, group in zip(values, groups.fetch(), strict=True):
        assert same(group["row"], embedding[strongest == value])

    back = {**blocks.flatten_keys().fetch(), **rest.flatten_keys().fetch()}
    assert back.keys() == weights.keys()
    assert all(same(back[key], weights[key]) for key in weights)
    size = sum(tensor.nbytes for tensor in back.values())
    print(f"{len(back)} tensors, {size} bytes, {len(groups)} groups, torch {torch.__version__}")
