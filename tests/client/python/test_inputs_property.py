"""Whatever users build comes back as the library holds it, or is refused by key.

TDSERVE_INPUT_COUNT sets the number of seeded inputs, and TDSERVE_INPUT_SEED the first seed. Each
goes through `put` and `fetch`, `fetch(out=)`, and several appends and a `take`. A refusal passes
only where `Input` says that docs/inputs.md allows one.
"""

import dataclasses
import functools
import os
import random
from collections import Counter
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
    lazy_stack,
    tensorclass,
)

import tdserve
from tests.support.values import as_lists, assert_same

COUNT = int(os.environ.get("TDSERVE_INPUT_COUNT", "400"))
FIRST_SEED = int(os.environ.get("TDSERVE_INPUT_SEED", "0"))
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64]
DTYPES += [torch.bfloat16, torch.float32, torch.float64]


class Draw:
    """Three sources of chance, so that two batches can agree in more or in less."""

    def __init__(self, schema, form, content):
        self.schema = random.Random(schema)  # What all batches of a name share, such as dtypes.
        self.form = random.Random(form)  # What a batch shares with its `out`, such as lengths.
        self.content = random.Random(content)

    def lengths(self, count, least=0):
        if self.form.random() < 0.4:
            return [self.form.randint(least, 3)] * count
        return [self.form.randint(least, 3) for _ in range(count)]

    def tensor(self, shape, dtype=torch.float32):
        numbers = [self.content.randrange(7) for _ in range(torch.Size(shape).numel())]
        return torch.tensor(numbers).to(dtype).view(shape)

    def word(self):
        return self.content.choice(["", "a", "é", "two words", "0"])

    def sizes(self):
        return [self.schema.randint(1, 3) for _ in range(self.schema.randint(0, 2))]


# Each of these makes a column of `count` rows.


def tensor(draw, count):
    made = draw.tensor([count, *draw.sizes()], draw.schema.choice(DTYPES))
    layout = draw.form.choice(["plain", "strided", "transposed", "with a gradient"])
    if layout == "strided":
        return torch.stack([made, made], -1)[..., 1]
    if layout == "transposed":
        return made.transpose(0, -1).contiguous().transpose(0, -1)
    return made.requires_grad_(layout != "plain" and made.is_floating_point())


def array(draw, count):
    dtype = draw.schema.choice(["?", "u1", "i8", "f4", "f8"])
    made = draw.tensor([count, *draw.sizes()]).numpy().astype(dtype)
    return draw.form.choice([made, np.asfortranarray(made)])


def reversed_array(draw, count):
    made = array(draw, count)
    return made.astype(made.dtype.newbyteorder(draw.form.choice("<>")))[..., ::-1]


def numbers(draw, count):
    scale = draw.schema.choice([1, 0.5])
    return [draw.content.randrange(9) * scale for _ in range(count)]


def tokens(draw, count):
    scale = draw.schema.choice([1, 0.25])
    return [[draw.content.randrange(9) * scale for _ in range(n)] for n in draw.lengths(count)]


def tensors(draw, count):
    sizes, dtype = draw.sizes(), draw.schema.choice(DTYPES)
    dim = draw.schema.randint(0, len(sizes))
    return [draw.tensor([*sizes[:dim], n, *sizes[dim:]], dtype) for n in draw.lengths(count, 1)]


def tuple_of_tensors(draw, count):
    return tuple(tensors(draw, count))


def arrays(draw, count):
    return [draw.tensor([n, 2]).numpy() for n in draw.lengths(count)]


def lists_of_tensors(draw, count):
    return [[draw.tensor([2]) for _ in range(n)] for n in draw.lengths(count)]


def pictures(draw, count):
    sizes = zip(draw.lengths(count, 1), draw.lengths(count, 1), strict=True)
    return [draw.tensor(size, torch.uint8) for size in sizes]


def jagged(draw, count):
    return torch.nested.nested_tensor(tensors(draw, count), layout=torch.jagged)


def strings(draw, count):
    return [draw.word() for _ in range(count)]


def array_of_strings(draw, count):
    return np.array(strings(draw, count), draw.schema.choice([str, object]))


def chats(draw, count):
    return [
        [{"role": "user", "content": draw.word()} for _ in range(n)] for n in draw.lengths(count)
    ]


def words(draw, count):
    return [[draw.word() for _ in range(n)] for n in draw.lengths(count)]


def optional_strings(draw, count):
    return [draw.content.choice([None, draw.word()]) for _ in range(count)]


def pairs(draw, count):
    return [(draw.word(), (draw.content.randrange(9), b"\xff")) for _ in range(count)]


def images(draw, count):
    return [
        {"pixels": draw.tensor([n, 2], torch.bfloat16), "grid": np.array([1, n])} if n else None
        for n in draw.lengths(count)
    ]


def one_string(draw, _):
    return draw.content.choice([None, "a", "b"])


def one_number(draw, _):
    return draw.content.randrange(9)


def unsendable(draw, count):
    bad = draw.schema.choice([1 << 100, object(), {1: 2}, "\ud800", {"set": {1}}])
    return [bad] * count


# Columns whose lengths decide their form. The library picks that for each batch on its own.
BY_LENGTH = [tokens, tensors, lists_of_tensors, pictures, chats, words]
# The library's tensordicts hold these in other ways, or not at all, by release.
FOR_DICTS = [reversed_array, tuple_of_tensors, arrays, one_number]
COLUMNS = [tensor, tensor, array, numbers, jagged, strings, array_of_strings, optional_strings]
COLUMNS += [pairs, images, one_string, *BY_LENGTH]
FOR_MEMBERS = [tensor, numbers, tensors, pictures, strings, optional_strings, images, words, chats]
CONTAINERS = ["dict", "dict", "tensordict", "tensorclass", "lazy stack", "lazy tensorclass"]


@functools.cache
def class_with(fields):
    return tensorclass(dataclasses.make_dataclass("Fields", [(f, Any, None) for f in fields]))


class Input:
    """A schema, from which batches are made."""

    def __init__(self, seed):
        self.seed = seed
        chance = random.Random(seed)
        self.container = chance.choice(CONTAINERS)
        self.is_lazy = self.container.startswith("lazy")
        choices = FOR_MEMBERS if self.is_lazy else COLUMNS + FOR_DICTS * (self.container == "dict")
        self.columns = {("first",): tensor}
        for number in range(chance.randint(1, 4)):
            parent = chance.choice([(), (), ("next",)])
            self.columns[(*parent, f"key{number}")] = chance.choice(choices)
        if self.container == "dict" and chance.random() < 0.1:
            self.columns["bad",] = unsendable

    def keys_with(self, *columns):
        return [path[-1] for path, column in self.columns.items() if column in columns]

    def batch(self, number, content=0):
        """Returns the data, its number of rows, and the rows that it must give by key."""
        count = random.Random(f"{self.seed} {number}").randint(1, 4)
        made = {}
        for path, column in self.columns.items():
            schema = f"{self.seed} {path}"
            made[path] = column(
                Draw(schema, f"{schema} {number}", f"{schema} {number} {content}"), count
            )
        if self.container == "dict":
            rows = {
                path: list(as_lists(value)) if hasattr(value, "__len__") else [value] * count
                for path, value in made.items()
                if not isinstance(value, str)
            }
            rows |= {path: [value] * count for path, value in made.items() if type(value) is str}
            return nested(made), count, rows
        data = self._in_the_library(made, count)
        return data, count, rows_of(data, self.columns)

    def _in_the_library(self, made, count):
        if self.is_lazy:
            rows = [{path: value[row] for path, value in made.items()} for row in range(count)]
            return lazy_stack([self._container_of(row, []) for row in rows])
        return self._container_of(made, [count])

    def _container_of(self, made, batch_size):
        entries = TensorDict(batch_size=batch_size)
        for path, value in made.items():
            if value is not None or len(path) > 1 or "tensorclass" not in self.container:
                entries[path] = entry_for(value, batch_size)
        if "tensorclass" not in self.container:
            return entries
        fields = tuple(dict.fromkeys(path[0] for path in made))
        return class_with(fields).from_tensordict(entries)


def entry_for(value, batch_size):
    """Has the library convert a value, or builds by hand what this release of it cannot."""
    if isinstance(value, dict):
        return NonTensorData(data=value)
    try:
        entry = TensorDict({"value": value}, batch_size).get("value")
    except (RuntimeError, AttributeError):
        entry = []
    if not isinstance(entry, list):
        return entry
    return NonTensorStack(*(NonTensorData(data=row) for row in value))


def nested(made):
    tree = {}
    for (*parent, name), value in made.items():
        (tree.setdefault(parent[0], {}) if parent else tree)[name] = value
    return tree


def rows_of(data, paths):
    return {path: column_of(data, path) for path in paths}


def column_of(data, path):
    """Returns a value for each row, as `data[row][path]` gives it."""
    if isinstance(data, dict):
        return as_lists(functools.reduce(dict.get, path, data))
    holder = data._tensordict if is_tensorclass(data) else data
    if isinstance(holder, LazyStackedTensorDict):
        return [value_of(member.get(path, None)) for member in holder.tensordicts]
    entry = holder.get(path, None)
    if entry is None:
        return [None] * len(holder)
    return as_lists(entry if isinstance(entry, torch.Tensor) else entry.tolist())


def value_of(entry):
    return as_lists(entry.tolist() if isinstance(entry, (NonTensorData, NonTensorStack)) else entry)


def is_refused(call, keys, tally):
    """Whether `call` was refused, which it may be only by naming one of `keys`."""
    try:
        call()
    except (TypeError, RuntimeError) as error:
        if not any(key in str(error) for key in keys):
            raise
        tally["refused"] += 1
        return True
    tally["accepted"] += 1
    return False


def check_put_and_fetch(client, given, tally):
    data, count, rows = given.batch(0)
    impossible = given.keys_with(unsendable, one_number)  # `put` never broadcasts.
    refused = is_refused(lambda: client.put("put", data, batch_size=[count]), impossible, tally)
    assert refused == bool(impossible)
    if refused:
        return
    fetched = client["put"].fetch()
    assert fetched.batch_size == (count,)
    assert rows_of(fetched, rows) == rows
    if isinstance(data, TensorDictBase) and not has_ragged_stacks(data):
        assert_same(fetched, data)
    elif isinstance(data, dict):
        check_forms_against_the_library(fetched, data, given, count)

    out, _, _ = given.batch(0, content=1)
    client["put"].fetch(out=out)
    for path, column in given.columns.items():
        filled = column_of(out, path)
        is_one_value = isinstance(out, dict) and column is one_string
        assert ([filled] * count if is_one_value else list(filled)) == rows[path], path


def has_ragged_stacks(data):
    """Those come back with a list as each row's value."""
    if isinstance(data, NonTensorStack):
        return -1 in data.batch_size
    if isinstance(data, LazyStackedTensorDict):
        return any(map(has_ragged_stacks, data.tensordicts))
    return isinstance(data, TensorDictBase) and any(map(has_ragged_stacks, data.values()))


def check_forms_against_the_library(fetched, data, given, count):
    for path, column in given.columns.items():
        if column not in [*FOR_DICTS, array_of_strings]:
            theirs = entry_for(functools.reduce(dict.get, path, data), [count])
            if isinstance(theirs, torch.Tensor) or column not in BY_LENGTH:
                assert_same(fetched.get(path), theirs)


def check_append_and_take(client, given, tally):
    impossible = given.keys_with(unsendable)
    # Pictures that differ in two dimensions cannot join others that fit a tensor.
    uncertain = given.keys_with(*([pictures] if given.container == "dict" else BY_LENGTH))
    name = f"appended {given.seed}"
    expected = {path: [] for path in given.columns}
    for number in range(random.Random(given.seed).randint(2, 4)):
        data, _, rows = given.batch(number)
        allowed = impossible + (uncertain if number else [])
        if not is_refused(functools.partial(client.append, name, data), allowed, tally):
            assert not impossible
            for path in expected:
                expected[path] += rows[path]
    if not impossible:
        with client[name].take(len(expected["first",]), timeout=0) as taken:
            assert rows_of(taken.fetch(), expected) == expected
        assert len(client[name]) == 0
        client.delete(name)


@pytest.mark.parametrize("check", [check_put_and_fetch, check_append_and_take])
def test_generated_inputs_agree_with_the_library(cpu_server, check):
    tally = Counter()
    with tdserve.connect(cpu_server.address) as client:
        for seed in range(FIRST_SEED, FIRST_SEED + COUNT):
            given = Input(seed)
            try:
                check(client, given, tally)
            except Exception as error:
                columns = {path: column.__name__ for path, column in given.columns.items()}
                raise AssertionError(f"seed {seed}: a {given.container} of {columns}") from error
    print(f"{check.__name__}: {COUNT} inputs, {dict(tally)}")
    assert tally.total() >= COUNT
