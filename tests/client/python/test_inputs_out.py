"""The `out` of a fetch may be anything that was put. It is filled whole, or left alone."""

from collections import UserDict

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

from tests.support.values import as_lists, jagged


@tensorclass
class Step:
    reward: torch.Tensor
    error: str | None = None


def steps(reward, *errors):
    return lazy_stack([Step(torch.tensor(reward), error) for error in errors])


def test_every_members_strings_are_replaced(put):
    out = put(steps(1.0, "new", None, "new too")).fetch(out=steps(0.0, "old", "old", None))
    assert [(step.reward, step.error) for step in out] == [(1, "new"), (1, None), (1, "new too")]
    assert put(steps(1.0, "a", "b")).fetch(out=steps(0.0, None, None)).error == ["a", "b"]


def test_a_dense_out_takes_the_members_strings(put):
    out = Step(torch.zeros(2), "old", batch_size=[2])
    assert put(steps(1.0, None, "new")).fetch(out=out).error == [None, "new"]
    ragged = lazy_stack([TensorDict(turns=["t"] * count) for count in (1, 2)])
    for out in [{}, TensorDict(batch_size=[2])]:
        assert put(ragged).fetch(out=out)["turns"] == [["t"], ["t", "t"]]


def test_strings_are_cut_along_any_dimension_that_out_is_stacked_on(put):
    words = NonTensorStack(NonTensorStack("a", "b"), NonTensorStack("c", "d"))
    out = lazy_stack([TensorDict(batch_size=[2]) for _ in range(2)], 1)
    put(TensorDict(words=words, batch_size=[2, 2], names=["x", "y"])).fetch(out=out)
    assert [member["words"] for member in out.tensordicts] == [["a", "c"], ["b", "d"]]
    assert put(out).fetch(out={})["words"] == [["a", "b"], ["c", "d"]]


def checkpoint(value):
    return {
        "step": value,
        "lr": value / 2,
        "betas": (value / 4, 0.5),
        "ids": [[value], [1] * (value + 2)],
        "layers": [torch.full([2], value), torch.full([3], value)],
        "reversed": np.arange(value, value + 3)[::-1],
        ("nested", "deep", "count"): value,
        ("nested", "weight"): torch.full([1], value),
        "mapping": UserDict(note=str(value), mean=np.full(2, value)),
        "steps": [TensorDict(x=torch.tensor(value))] * 1,
    }


def test_a_dict_is_filled_in_the_form_in_which_it_was_put(put):
    out = checkpoint(0)
    held = [out["layers"][1], out["reversed"], out["mapping"]["mean"]]
    put(checkpoint(3)).fetch(out=out)
    assert repr(out) == repr(checkpoint(3))
    assert as_lists([*held, out["steps"][0]["x"]]) == [[3, 3, 3], [5, 4, 3], [3, 3], 3]


def test_jagged_rows_with_holes_are_filled_and_the_holes_left_alone(put):
    padded = torch.zeros(2, 4, dtype=torch.int64)
    holes = torch.nested.narrow(padded, 1, 0, torch.tensor([1, 2]), layout=torch.jagged)
    put({"rows": jagged([7], [8, 9])}).fetch(out={"rows": holes})
    assert padded.tolist() == [[7, 0, 0, 0], [8, 9, 0, 0]]


def test_equally_long_rows_fill_a_jagged_out(put):
    out = put({"rows": [[1], [2]]}).fetch(out={"rows": jagged([0], [0])})
    assert as_lists(out["rows"]) == [[1], [2]]


@pytest.mark.parametrize(
    ("stored", "held"),
    [
        (steps(1.0, "new"), steps(0.0, "old").lock_()),
        (Step(torch.ones(1), "new"), Step(torch.zeros(1), "old").lock_()),
        (lazy_stack([TensorDict(), TensorDict(note="new")]), {"note": "old"}),
        (torch.ones(2), 0),
        (1, "text"),
        (torch.ones(2), np.broadcast_to(np.float32(0), [2])),
        (torch.ones(2), np.zeros(2)),
        (torch.ones(2, 1), [torch.zeros(1)]),
        (torch.ones(2), (torch.zeros(()), 0)),
        (jagged([1], [2, 3]), jagged([0], [0], [0])),
    ],
    ids=lambda _: "",
)
def test_a_refusal_names_its_key_and_changes_nothing(put, stored, held):
    out = {"first": torch.zeros(1), "step": 0, "label": "old", "last": held}
    remote = put({"first": torch.ones(1), "step": 1, "label": "new", "last": stored})
    with pytest.raises(RuntimeError, match="'last'") as refusal:
        remote.fetch(out=out)
    assert "partly" not in str(refusal.value)
    assert (out["first"], out["step"], out["label"]) == (0, 0, "old")
