"""Every public Python name has a docstring with an example, and the examples are true."""

import dataclasses
import doctest
import functools
import inspect
import os
import re
from pathlib import Path

import pytest
import torch

import tdserve

# The special methods that users call through an operator or a built-in function.
OPERATORS = {"__contains__", "__delitem__", "__getitem__", "__iter__", "__len__", "__setitem__"}


def members_of(cls):
    """Yields the public methods and properties that the package gives a class."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("tdserve.")]
    for name, member in {n: m for base in bases for n, m in vars(base).items()}.items():
        is_public = not name.startswith("_") or name in OPERATORS
        if is_public and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


def public_names():
    yield "tdserve", tdserve
    yield "dcp", tdserve.dcp
    yield from ((f"dcp.{name}", getattr(tdserve.dcp, name)) for name in tdserve.dcp.__all__)
    for name in tdserve.__all__:
        value = getattr(tdserve, name)
        yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{member}", found) for member, found in members_of(value))


PUBLIC = dict(public_names())


def docstring_of(name):
    """Unlike inspect.getdoc, it does not fall back on a base class's."""
    return inspect.cleandoc(PUBLIC[name].__doc__ or "")


def test_the_search_finds_inherited_cached_and_special_members():
    expected = {"RemoteTensorDict.fetch", "RemoteTensorDict.shape", "Groups.indices"}
    assert expected | {"Client.__getitem__"} <= PUBLIC.keys()


def test_every_public_name_has_a_sentence_and_an_example():
    complete = re.compile(r".+\.\n\n(.*\n)*Example:\n +>>> ")
    assert [name for name in PUBLIC if not complete.match(docstring_of(name))] == []


def test_every_field_is_described():
    for name, value in PUBLIC.items():
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            assert f"\n    {field.name}: " in docstring_of(name), f"{name}.{field.name}"


def test_public_calls_return_no_private_class():
    """Or its methods would escape the tests above."""
    for name, value in PUBLIC.items():
        if isinstance(value, property | functools.cached_property):
            value = value.fget if isinstance(value, property) else value.func
        if inspect.isfunction(value):
            returned = inspect.formatannotation(value.__annotations__["return"])
            assert set(re.findall(r"tdserve[\w.]*\.(\w+)", returned)) <= set(tdserve.__all__), name


@pytest.fixture(scope="module")
def own_server():
    with tdserve.local_server("cpu") as server:
        yield server


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_is_true(name, own_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Examples start processes, for which a relative path would now lead nowhere.
    monkeypatch.setenv("PYTHONPATH", str(Path(tdserve.__file__).parents[1]), prepend=os.pathsep)
    report = []
    with tdserve.connect(own_server.address) as client:
        for stored in client:
            client.delete(stored)
        names = {"tdserve": tdserve, "torch": torch, "client": client}
        example = doctest.DocTestParser().get_doctest(docstring_of(name), names, name, None, 0)
        outcome = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert outcome.attempted > 0
    assert outcome.failed == 0, "".join(report)
