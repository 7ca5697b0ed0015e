"""distilgpt2 from FSDP2 into other layouts. `./run test-training` runs it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import tdserve
from tests.client.python.test_peak_memory import extra_bytes_of
from tests.support.processes import WITH_METRICS, Server, run
from tests.support.ranks import run_ranks
from tests.support.sharding import (
    assert_same_bits,
    local_bytes,
    tensor_parallel,
    wiped,
    with_fsdp,
)

MIB = 1 << 20
# As Megatron cuts them. GPT-2 keeps its matrices as [inputs, outputs].
BY_COLUMN = ("c_attn.weight", "c_attn.bias", "c_fc.weight", "c_fc.bias")
BY_ROW = ("c_proj.weight", "wte.weight", "lm_head.weight")


def pretrained(dtype):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
    # Its own buffers are not part of its state.
    model.register_buffer("token_counts", torch.arange(model.config.vocab_size))
    return model


def fsdp_state(dtype):
    model = pretrained(dtype)
    return with_fsdp(model, model.transformer.h).state_dict()


def publish(address, dtype):
    return tdserve.connect(address).publish("gpt2", fsdp_state(dtype))


def load(address, dtype, layout):
    if layout == "fsdp":
        state = fsdp_state(dtype)
    else:
        state = tensor_parallel(pretrained(dtype).state_dict(), BY_COLUMN, BY_ROW)
    client = tdserve.connect(address)
    wiped(state)
    extra = extra_bytes_of(lambda: client.load("gpt2", state))
    assert_same_bits(state, pretrained(dtype).state_dict())
    return local_bytes(state), extra


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_loads_bit_for_bit_from_servers_that_each_hold_half(dtype, tmp_path):
    model = pretrained(dtype)
    expected = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    budget = f"--max-bytes={local_bytes(model.state_dict()) * 3 // 4}"
    with Server(budget, WITH_METRICS) as first, Server(budget, WITH_METRICS) as second:
        with pytest.raises(tdserve.ResourceExhaustedError):
            tdserve.connect(first.address).publish("gpt2", model.state_dict())
        client = tdserve.connect([first.address, second.address])
        version, _ = run_ranks(2, publish, client.address, dtype)

        assert client.load("gpt2", wiped(model.state_dict())) == version
        assert_same_bits(model.state_dict(), expected)

        def sent():
            return sum(server.sent_bytes() for server in (first, second))

        for ranks, layout in [(3, "fsdp"), (2, "parallel"), (3, "parallel")]:
            before = sent()
            needed, extra = zip(*run_ranks(ranks, load, client.address, dtype, layout), strict=True)
            moved = (sent() - before) / sum(needed)
            print(
                f"{dtype}, {layout} on {ranks}: {moved:.4f} moved, {max(extra) / MIB:.0f} MiB more"
            )
            assert 1 <= moved <= 1.05
            assert max(extra) <= 64 * MIB

        run("tdctl", "--address", client.address, "get", "gpt2", tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    del expected["token_counts"]
    assert_same_bits(saved.state_dict(), expected)
