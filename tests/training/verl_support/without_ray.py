"""Lets verl be imported without Ray, and runs its actors in processes of their own."""

import asyncio
import functools
import importlib.machinery
import inspect
import multiprocessing
import sys
import threading
import types
from concurrent.futures import Future, ProcessPoolExecutor

# verl imports these for its cluster, its model engines, its HTTP servers and its data files.
ABSENT = {"ray", "accelerate", "aiohttp", "datasets", "fastapi", "pandas", "peft", "uvicorn"}


class EmptyModule(types.ModuleType):
    """Any name in it can be imported, subclassed or used in an annotation, but not called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} is stubbed out")

        members = {"__new__": refuse, "__class_getitem__": classmethod(lambda cls, _: cls)}
        setattr(self, name, type(name, (), members))
        return getattr(self, name)


class Finder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        if module.__name__ == "ray":
            module.ObjectRef = Future
            module.get = get
            module.put = lambda value: value
            module.remote = lambda target=None, **_: target or (lambda target: target)


def install():
    """Comes before any installed Ray, which must never be started here."""
    assert not ABSENT & sys.modules.keys()
    sys.meta_path.insert(0, Finder())


def get(futures):
    return [*map(get, futures)] if isinstance(futures, list) else futures.result()


class Actor:
    """An object in another process. As in Ray, `actor.method.remote(...)` pickles its arguments."""

    def __init__(self, make, *arguments):
        # Forked, so that verl is not imported again.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self._pool.submit(_start, make, *arguments).result()

    def __getattr__(self, method):
        return types.SimpleNamespace(remote=functools.partial(self._pool.submit, _call, method))


_inside = types.SimpleNamespace()  # In an actor's process, its object and its event loop.


def _start(make, *arguments):
    _inside.object = make(*arguments)
    _inside.loop = asyncio.new_event_loop()
    threading.Thread(target=_inside.loop.run_forever, daemon=True).start()


def _call(method, *arguments, **keywords):
    outcome = getattr(_inside.object, method)(*arguments, **keywords)
    if inspect.iscoroutine(outcome):
        return asyncio.run_coroutine_threadsafe(outcome, _inside.loop).result()
    return outcome
