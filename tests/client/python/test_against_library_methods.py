"""Indexing, shapes and the other methods give the library's results, on every kind of content.

The library reshapes jagged and lazy content unreliably. For those the judge is the same call on
plain tensors.
"""

import numpy as np
import pytest
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    lazy_stack,
)

import tdserve
from tests.support.values import jagged, plain

ERRORS = (KeyError, IndexError, ValueError, TypeError, RuntimeError)
ALL = slice(None)
BATCH = [4, 1, 3]
TOKENS = [[1], [2, 3], [4], [5, 6, 7]]


def dense():
    numbers = torch.arange(12).view(BATCH)
    entries = {"x": numbers, "wide": torch.stack([numbers, -numbers], -1).float()}
    return TensorDict(entries, BATCH, names=["env", None, "time"])


def nested():
    td = dense()
    td["next"] = TensorDict({"r": td["wide"] * 2, "deep": {"done": td["wide"] > 3}}, [*BATCH, 2])
    td["hollow"] = TensorDict(batch_size=BATCH)
    return td


def non_tensor():
    td = dense()
    td["note"] = NonTensorData(data="shared", batch_size=BATCH)
    td["word"] = NonTensorStack.from_list(np.char.add("w", td["x"].numpy().astype(str)).tolist())
    return td


def ragged():
    return TensorDict({"x": torch.arange(4), "tokens": jagged(*TOKENS)}, [4])


def lazy(dim):
    return lambda: lazy_stack([member.clone() for member in nested().unbind(dim)], dim)


CONTENTS = {
    "dense": dense,
    "nested": nested,
    "non-tensor": non_tensor,
    "jagged": ragged,
    "lazy": lazy(0),
    "lazy in time": lazy(2),
}


@pytest.fixture(params=CONTENTS)
def kind(request):
    return request.param


@pytest.fixture(params=["put", "appended"])
def store(request, cpu_server, kind):
    """Returns a function that stores the content anew."""
    with tdserve.connect(cpu_server.address) as client:

        def stored():
            local = CONTENTS[kind]()
            if request.param == "put" or kind == "lazy in time":
                return client.put("methods", local)
            if "methods" in client:
                client.delete("methods")
            for rows in [[0], [1, 2, 3]]:
                client.append("methods", rows_of(local, rows))
            return client["methods"]

        yield stored


def rows_of(td, rows):
    if "tokens" not in td:
        return td[rows[0] : rows[-1] + 1]
    tokens = jagged(*(td["tokens"][row] for row in rows))
    return TensorDict({"x": td["x"][rows], "tokens": tokens}, [len(rows)])


def content(value, with_names=True):
    """Returns values, batch sizes, keys and names, whether they are held densely or lazily."""
    if isinstance(value, tdserve.RemoteTensorDict):
        fetched = value.fetch()
        assert value.batch_size == fetched.batch_size
        value = fetched
    if is_non_tensor(value):
        return tuple(value.batch_size), value.tolist()
    if isinstance(value, TensorDictBase):
        entries = {key: content(entry, with_names) for key, entry in value.items()}
        return tuple(value.batch_size), with_names and list(value.names), entries
    if isinstance(value, (list, tuple)):
        return [content(item, with_names) for item in value]
    return plain(value)


def outcome(call, td, with_names=True):
    try:
        return content(call(td), with_names)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))


MASK = torch.tensor([True, False, True, True])
INDICES = [
    *[
        (),
        ...,
        None,
        (1,),
        (ALL, 0),
        (-1, 0, 2),
        (ALL, ALL, slice(1, None)),
        (slice(1, 3), ALL, -1),
    ],
    *[(..., 1), (1, ...), (2, ..., slice(None, None, 2)), (..., None), (None, 1, None, ..., 0)],
    *[([3, 0], 0), (ALL, ALL, [2, 2, 0]), (1, ALL, np.array([1, 0])), (..., range(2)), (None, [1])],
    *[(MASK, 0), (..., MASK[:3]), (MASK.tolist(), ALL, 1), (ALL, torch.tensor(0), np.int32(1))],
    *[torch.tensor([[0, 1], [3, 2]]), torch.tensor([[2], [1]]), (..., torch.tensor([[2, 0]]))],
    *[([0, 3], [0, 0]), ([0, 3], ALL, [2, -2]), (ALL, [0, 0], [1, 2]), ([3, 3, -1], 0, [0, 1, 2])],
    *[(ALL, [0, 0], None, [1, 2]), (None, [1, 2], [0, 0]), (MASK, ALL, [0, 1, 2])],
    *[dense()["x"] % 5 == 0, (ALL, torch.tensor([[True, False, True]])), dense()["x"][..., 0] > 2],
    (torch.tensor([[0, 1], [3, 2]]), ALL, torch.tensor([[2, 0], [1, 1]])),
]
BROADCAST_INDICES = [([0, 3], ALL, [1]), (torch.tensor([[0], [2]]), 0, torch.tensor([0, 1, 2]))]
BAD_INDICES = [
    *[(0, 1), (ALL, ALL, [3]), (0, 0, 0, 0), (ALL,) * 4, (0, ..., 0, 0, 0), (ALL, MASK)],
    *[([0, 1], ALL, [0, 1, 2]), torch.ones(4, 2, dtype=torch.bool), ([0, 4], [0, 0])],
]

READS = [
    *["reshape(12)", "reshape(2, -1)", "reshape([2, 2])", "reshape(-1, 1)", "reshape(5)"],
    *["flatten()", "flatten(0, 1)", "flatten(1)", "flatten(1, -1)", "flatten()[5]"],
    *["unflatten(0, (2, 2))", "unflatten(-1, (1, -1))", "unflatten(0, (3, 2))"],
    *["squeeze()", "squeeze(0)", "squeeze(-2)", "squeeze(3)", "__getitem__(slice(1)).squeeze(0)"],
    *["unsqueeze(0)", "unsqueeze(1)", "unsqueeze(-1)", "unsqueeze(5)"],
    *["unbind(0)", "unbind(-1)", "unbind(3)", "split(3)", "split([1, 2], -1)", "split(9, -1)"],
    *["split(0)", "split([1, 1])", "chunk(3)", "chunk(2, dim=-1)", "chunk(0)"],
    *["clone()", "clone(False)", "copy()", "empty()", "empty(recurse=True)", "to('cpu')", "cpu()"],
    *["numel()", "dim()", "ndimension()", "size()", "size(-1)", "size(3)", "is_empty()"],
    *["get_non_tensor('x')", "get_non_tensor('absent', 1)", "get_non_tensor('absent')"],
]
WRITES = [
    *["pop('x')", "pop('next')", "pop(('next', 'deep', 'done'))", "pop('word')", "pop('tokens')"],
    *["pop('absent', 1)", "pop(('x', 'below'), 1)", "pop('hollow')", "pop(('next', 'deep'))"],
    *["rename_key_('x', 'y')", "rename_key_('x', ('new', 'x'))", "rename_key_('x', 'wide')"],
    *["rename_key_('x', 'wide', safe=True)", "rename_key_(('next', 'r'), 'r')"],
    *["set_non_tensor('x', [1, 2])", "set_non_tensor(('next', 'why'), 3)"],
    *["select('x', inplace=True)", "select('x', ('next', 'r'), inplace=True, strict=False)"],
    *["select('absent', inplace=True)", "exclude('x', ('next', 'r'), 'absent', inplace=True)"],
    *["set('x', td['x'] * 0.5, inplace=True)", "set('y', td['x'], inplace=True)"],
    *["update({'x': td['x'] * 0.5, 'y': td['x'] + 1}, inplace=True)", "update(x=td['x'] * 0.5)"],
]


def method(source):
    return lambda td: eval(f"td.{source}")


def indexing(index):
    return lambda td: td[index]


def judge_of(kind):
    if kind == "jagged":
        return ragged().exclude("tokens")
    return nested() if kind.startswith("lazy") else CONTENTS[kind]()


def without_tokens(result):
    """Checks that each element of a handle has the jagged row of its "x", and drops those."""
    if isinstance(result, tuple) and not isinstance(result, torch.Size):
        return tuple(map(without_tokens, result))
    if not isinstance(result, (tdserve.RemoteTensorDict, TensorDictBase)):
        return result
    if isinstance(result, tdserve.RemoteTensorDict) and "x" in result:
        for element in result.flatten():
            assert element["tokens"].tolist() == TOKENS[element["x"]]
    return result.exclude("tokens")


def check_agreement(call, remote, kind, *, with_names=True):
    is_jagged = kind == "jagged"
    # In nested tensordicts the library drops names that it keeps at the top.
    with_names &= kind in ("dense", "non-tensor")
    ours = outcome((lambda td: without_tokens(call(td))) if is_jagged else call, remote, with_names)
    theirs = outcome(call, judge_of(kind), with_names)
    if theirs in (IndexError, RuntimeError, ValueError):  # It picks among them at will.
        assert ours in (IndexError, RuntimeError, ValueError)
    else:
        assert ours == theirs


def test_indexing_agrees(store, kind, subtests):
    remote = store()
    for index in INDICES:
        with subtests.test(str(index)):
            check_agreement(indexing(index), remote, kind)
    for index in BROADCAST_INDICES:  # The library names these by their shapes.
        with subtests.test(str(index)):
            check_agreement(indexing(index), remote, kind, with_names=False)


@pytest.mark.parametrize("index", BAD_INDICES, ids=range(len(BAD_INDICES)))
def test_an_index_that_the_library_refuses_is_an_index_error(put, index):
    with pytest.raises((IndexError, RuntimeError)):
        dense()[index]
    with pytest.raises(IndexError):
        put(dense())[index].fetch()


def test_reads_agree(store, kind, subtests):
    remote = store()
    for source in READS:
        with subtests.test(source):
            check_agreement(method(source), remote, kind)


def test_writes_agree(store, kind, subtests):
    for source in WRITES:
        with subtests.test(source):
            remote, local = store(), CONTENTS[kind]()
            assert outcome(method(source), remote) == outcome(method(source), local)
            assert content(remote) == content(local)
