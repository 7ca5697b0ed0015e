"""Random trees and operation sequences give the same outcome here as in the tensordict library.

`differs` leaves out exactly the differences that docs/differences.md lists.
"""

import math

import tensordict
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, is_non_tensor

import tdserve
from tests.conformance.cases import IS_LEAF, comparable_groups, fetched, parse_stack
from tests.support.values import plain

NAMES = st.sampled_from(["a", "b", "c", "a.b", "b.c", "é"])
DTYPES = st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32])
WORDS = st.sampled_from(["", "ant", "Bee"])
ERRORS = (KeyError, IndexError, ValueError, TypeError, RuntimeError)
PREDICATES = [
    lambda key, leaf: key[-1] == "a",
    lambda key, leaf: leaf.is_floating_point(),
    lambda key, leaf: leaf.ndim == 2,
]


@st.composite
def tensors(draw, shape):
    count = math.prod(shape)
    values = draw(st.lists(st.integers(0, 2), min_size=count, max_size=count))
    return torch.tensor(values).to(draw(DTYPES)).view(shape)


@st.composite
def entries(draw, batch, depth=0):
    shape = batch + draw(st.lists(st.integers(1, 2), max_size=1))
    kind = draw(st.sampled_from(["tensor", "tensor", "tensor", "tree", "tree", "shared", "stack"]))
    if kind == "tree" and depth < 2:
        return draw(trees(shape, depth + 1))
    if kind == "shared":
        return NonTensorData(data=draw(WORDS), batch_size=batch)
    if kind == "stack" and batch and 0 not in batch:
        return parse_stack(iter([draw(WORDS) for _ in range(math.prod(batch))]), batch)
    return draw(tensors(shape))


@st.composite
def trees(draw, batch, depth=0):
    names = draw(st.lists(NAMES, unique=True, min_size=1 - bool(depth), max_size=4))
    return TensorDict({name: draw(entries(batch, depth)) for name in names}, batch)


@st.composite
def roots(draw):
    batch = draw(st.lists(st.integers(1, 4), max_size=2))
    tree = draw(trees(batch))
    if draw(st.integers(0, 2)):
        return tree.refine_names(*"xy"[: len(batch)]) if draw(st.booleans()) else tree
    members = [tree.clone() for _ in range(draw(st.integers(1, 3)))]
    for number, member in enumerate(members):
        member.apply_(lambda leaf, shift=number: (leaf.long() + shift) % 2)
    if draw(st.booleans()):
        for member in members:
            member["r"] = torch.ones(*batch, draw(st.integers(1, 3)))
    return LazyStackedTensorDict(*members, stack_dim=draw(st.integers(0, len(batch))))


def draw_call(draw, td):
    """Returns a method's name, its arguments and its keyword arguments."""
    present = [key if isinstance(key, tuple) else (key,) for key in td.keys(include_nested=True)]
    anywhere = st.lists(NAMES, min_size=1, max_size=3).map(tuple)
    keys = st.one_of(*[st.sampled_from(present)] * 3, anywhere) if present else anywhere
    key_lists = st.lists(keys, max_size=3)
    flag = st.booleans()
    batch = [max(size, 1) for size in td.batch_size]
    rows = st.integers(-5, 4)
    filters = {"include_nested": flag, "leaves_only": flag}
    filters["is_leaf"] = st.sampled_from([None, *IS_LEAF.values()])
    forms = [{}, {"default": None}, {"as_list": True}, {"as_nested_tensor": True}]
    forms.append({"as_padded_tensor": True, "padding_side": "left", "padding_value": 1})
    renamings = st.dictionaries(keys, anywhere, max_size=2)
    slices = st.builds(slice, st.none() | rows, st.none() | rows, st.integers(1, 2))
    calls = {
        "keys": ([], {**filters, "sort": flag}),
        "contains": ([keys], filters),
        "get": (
            [keys],
            {name: st.just(value) for name, value in draw(st.sampled_from(forms)).items()},
        ),
        "split_keys": (
            [key_lists | renamings | st.sampled_from(PREDICATES)] * draw(st.integers(0, 2)),
            {"strict": flag, "reproduce_struct": flag, "inplace": flag},
        ),
        "unflatten_keys": ([], {"inplace": flag}),
        "flatten_keys": ([st.sampled_from("./")], {"inplace": flag}),
        "group_by": ([keys], {}),
        "set": ([keys, entries(batch) | tensors([5])], {}),
        "del_": ([keys], {}),
        "select": ([keys] * draw(st.integers(1, 2)), {"strict": flag}),
        "exclude": ([keys], {}),
        "__getitem__": ([rows | slices | st.lists(rows, min_size=1, max_size=3)], {}),
    }
    method = draw(st.sampled_from(list(calls)))
    args, options = calls[method]
    return method, [draw(arg) for arg in args], {name: draw(one) for name, one in options.items()}


def apply(td, method, args, options):
    """Returns the outcome in comparable form, and the tensordicts to go on with."""
    try:
        if method == "keys":
            return list(td.keys(**options)), [td]
        if method == "contains":
            return args[0] in td.keys(**options), [td]
        if method == "get":
            return plain(td.get(*args, **options)), [td]
        if method == "group_by":
            library = tdserve if isinstance(td, tdserve.RemoteTensorDict) else tensordict
            values, groups = library.group_by(td, *args)
            return plain(comparable_groups(values, fetched(groups))), [td, *groups]
        result = getattr(td, method)(*args, **options)
        results = list(result) if isinstance(result, tuple) else [result]
        return plain([fetched(one) for one in results]), results
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind)), [td]


def entry_at(td, key):
    """The first member's entry, or None; never one inside non-tensor data."""
    for name in key:
        td = (
            td.tensordicts[0]
            if isinstance(td, LazyStackedTensorDict) and not is_non_tensor(td)
            else td
        )
        td = td.get(name) if isinstance(td, TensorDict) else None
    return td


def runs_through(td, key, is_kind):
    return any(is_kind(entry_at(td, key[:depth])) for depth in range(1, len(key)))


def overlap(keys):
    return any(a != b and a == b[: len(a)] for a in keys for b in keys)


def is_ragged(td):
    members = td.tensordicts if isinstance(td, LazyStackedTensorDict) else []
    return len({str([leaf.shape for leaf in member.values(True, True)]) for member in members}) > 1


def split_differs(td, key_sets, options):
    listed = [list(keys) for keys in key_sets if not callable(keys)]
    named = [key for keys in listed for key in keys]
    return (
        is_ragged(td)
        or any(map(overlap, listed))
        or (
            isinstance(td, LazyStackedTensorDict)
            and sum(map(len, map(set, listed))) > len(set(named))
        )
        or (options["strict"] and any(runs_through(td, key, torch.is_tensor) for key in named))
        or (
            options["reproduce_struct"]
            and any(isinstance(entry_at(td, key), TensorDict) for key in named)
        )
    )


def moves_into_deeper_batch(td):
    first = td.tensordicts[0] if isinstance(td, LazyStackedTensorDict) else td
    parents = [entry_at(td, name.split(".")[:1]) for name in iter(td.keys()) if "." in name]
    return any(isinstance(one, TensorDict) and one.batch_dims > first.batch_dims for one in parents)


def differs(td, method, args, options):
    keys = [arg for arg in args if isinstance(arg, tuple)]
    if method == "unflatten_keys":
        keys = [tuple(name.split(".")) for name in iter(td.keys())]
    elif method == "split_keys":
        keys = [key for one in args if not callable(one) for key in one]
    if method not in ("get", "contains") and any(
        runs_through(td, key, is_non_tensor) for key in keys
    ):
        return True
    match method:
        case "get":
            entry = entry_at(td, args[0])
            return "as_padded_tensor" in options and torch.is_tensor(entry) and entry.dim() == 0
        case "flatten_keys":
            joined = {args[0].join(key) for key in td.keys(True) if isinstance(key, tuple)}
            return options["inplace"] and any(
                isinstance(entry_at(td, [name]), TensorDict) for name in joined
            )
        case "set":
            holders = [entry_at(td, keys[0][:depth]) for depth in range(1, len(keys[0]))]
            return isinstance(td, LazyStackedTensorDict) and any(
                isinstance(one, TensorDict) and one.batch_dims >= td.batch_dims for one in holders
            )
        case "select":
            return overlap(keys)
        case "split_keys":
            return split_differs(td, args, options)
        case "unflatten_keys":
            return moves_into_deeper_batch(td) or (
                overlap(keys)
                and any(is_non_tensor(entry_at(td, [name])) for name in iter(td.keys()))
            )
        case "__getitem__":
            return not list(td.keys(include_nested=True, leaves_only=True))
    return False


@seed(0)
@settings(max_examples=600, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_operation_sequences_agree(client, data):
    local = data.draw(roots())
    remote = client.put("random", local)
    for _ in range(5):
        call = draw_call(data.draw, local)
        if differs(local, *call):
            continue
        before = local.clone()
        actual, remotes = apply(remote, *call)
        expected, locals_ = apply(local, *call)
        assert actual == expected, (plain(before), call)
        if expected in ERRORS:
            local = before  # The library may have done half the work.
        else:
            choice = data.draw(st.integers(0, len(remotes) - 1))
            local, remote = locals_[choice].clone(), remotes[choice].snapshot()
        assert plain(remote.fetch()) == plain(local)
