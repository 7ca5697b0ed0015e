"""Runs the cases of cases.jsonl on a handle or on the tensordict library.

`python -m tests.conformance.cases` lists those that the installed library answers differently.
"""

import builtins
import json
import warnings
from functools import partial
from pathlib import Path

import tensordict
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

import tdserve
from tests.support.values import assert_same

LINES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
IS_LEAF = {
    "default": tensordict.default_is_leaf,
    "nontensor": tensordict.is_leaf_nontensor,
    "always": lambda _: True,
}


def parse_tensor(node):
    dtype = getattr(torch, node["dtype"])
    if dtype.is_complex:
        data = [complex(*map(float, pair)) for pair in node["data"]]
    else:
        data = list(map(float if dtype.is_floating_point else int, node["data"]))
    return torch.tensor(data, dtype=dtype).view(node["shape"])


def parse_stack(values, shape):
    if not shape:
        return NonTensorData(data=next(values))
    members = [parse_stack(values, shape[1:]) for _ in range(shape[0])]
    return NonTensorStack(*members, batch_size=None if members else shape[1:])


def parse(node):
    match node["kind"]:
        case "tensor":
            return parse_tensor(node)
        case "tensordict":
            entries = {name: parse(entry) for name, entry in node["entries"]}
            return TensorDict(entries, node["batch_size"], names=node.get("names"))
        case "lazy_stack":
            return LazyStackedTensorDict(*map(parse, node["members"]), stack_dim=node["stack_dim"])
        case "non_tensor":
            return NonTensorData(data=node["value"], batch_size=node["batch_size"])
        case "non_tensor_stack":
            return parse_stack(iter(node["values"]), node["batch_size"])
        case "list":
            return [parse(item) for item in node["items"]]
        case "nested_tensor":
            items = [parse(item) for item in node["items"]]
            return torch.nested.nested_tensor(items, layout=getattr(torch, node["layout"]))
        case "values":
            return node["items"]
    assert node["kind"] == "none"
    return None


def holds(predicate, key, leaf):
    match predicate["test"]:
        case "key_prefix":
            return list(key[: len(predicate["key"])]) == predicate["key"]
        case "key_last":
            return key[-1] == predicate["name"]
        case "dtype":
            return str(leaf.dtype).removeprefix("torch.") in predicate["in"]
        case "ndim":
            return predicate["min"] <= leaf.ndim <= predicate["max"]
        case "size":
            dim = predicate["dim"]
            return -leaf.ndim <= dim < leaf.ndim and leaf.shape[dim] == predicate["equals"]
        case "not":
            return not holds(predicate["of"], key, leaf)
    combine = {"all": all, "any": any}[predicate["test"]]
    return combine(holds(inner, key, leaf) for inner in predicate["of"])


def parse_key_set(key_set):
    if "predicate" in key_set:
        return lambda key, leaf: holds(key_set["predicate"], key, leaf)
    if "rename" in key_set:
        return {tuple(old): tuple(new) for old, new in key_set["rename"]}
    return [tuple(key) for key in key_set["keys"]]


def fetched(value):
    if isinstance(value, (tuple, tdserve.Groups)):
        return [fetched(item) for item in value]
    return value.fetch() if isinstance(value, tdserve.RemoteTensorDict) else value


def comparable_groups(values, groups):
    is_float = isinstance(values, torch.Tensor) and values.is_floating_point()
    return [values + 0.0 if is_float else values, groups]


def call(td, op, args):
    args = dict(args)
    key = tuple(args.pop("key", ()))
    parsers = {"is_leaf": IS_LEAF.get, "default": parse, "layout": partial(getattr, torch)}
    args |= {name: parser(args[name]) for name, parser in parsers.items() if name in args}
    match op:
        case "keys":
            return [[key] if isinstance(key, str) else list(key) for key in td.keys(**args)]
        case "contains":
            return key in td.keys(**args)
        case "get":
            return td.get(key, **args)
        case "set":
            return td.set(key, parse(args["value"]))
        case "split_keys":
            return td.split_keys(*map(parse_key_set, args.pop("key_sets")), **args)
        case "group_by":
            library = tdserve if isinstance(td, tdserve.RemoteTensorDict) else tensordict
            return comparable_groups(*fetched(library.group_by(td, key)))
        case "index":
            ((how, index),) = args.items()
            return td[slice(*index) if how == "slice" else torch.tensor(index)]
    return getattr(td, op)(**args)


def expected(op, result):
    if op == "group_by":
        return comparable_groups(
            parse(result["values"]), [parse(node) for node in result["groups"]]
        )
    if op == "split_keys":
        return [parse(node) for node in result]
    return result if op in ("keys", "contains") else parse(result)


def check(case, store):
    """`store` turns the input into the tensordict or handle under test."""
    op, args = case["op"], case["args"]
    td = store(parse(case["input"]))
    if case.get("locked"):
        td.lock_()
    content = parse(case["input"])
    try:
        actual = fetched(call(td, op, args))
    except getattr(builtins, case.get("error", "StopIteration")):
        actual = case["error"]
    if "error" in case:
        assert_same(actual, case["error"])
    else:
        result = expected(op, case["result"])
        assert_same(actual, result)
        if op == "set" or args.get("inplace"):
            content = result[-1] if op == "split_keys" else result
    assert_same(fetched(td), content)
    td.unlock_()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for each in CASES:
        try:
            check(each, lambda td: td)
        except Exception as error:
            print(each["id"], type(error).__name__, str(error)[:100].replace("\n", " "))
