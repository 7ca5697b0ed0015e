"""The async client behind the blocking client's interface, so that one set of tests serves both.

Each call is made on the async object, by its public name, and awaited on a loop in another thread.
"""

import abc
import asyncio
import collections.abc
import functools
import inspect
import os
import threading

import tdserve
from tdserve import aio
from tdserve._codec._inputs import is_key
from tdserve.aio._runner import current_runner


@functools.cache
def _loop_of(_pid):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="the tests' loop", daemon=True).start()
    return loop


def _awaited(awaitable):
    if (runner := current_runner()) is not None:  # In a test's callback, which runs on the loop.
        return runner.wait(awaitable)

    async def outcome():
        try:
            return [await awaitable], []
        except Exception as error:  # The future would put a plain TimeoutError in place of ours.
            return [], [error]

    future = asyncio.run_coroutine_threadsafe(outcome(), _loop_of(os.getpid()))
    try:
        values, errors = future.result()
    finally:
        future.cancel()  # After Ctrl-C.
    if errors:
        raise errors.pop()
    return values.pop()


def _items_of(iteration):
    while True:
        try:
            yield adapted(_awaited(anext(iteration)))
        except StopAsyncIteration:
            return


def adapted(value):
    if type(value) in _ADAPTERS:
        return _ADAPTERS[type(value)](value)
    if inspect.isawaitable(value):
        return adapted(_awaited(value))
    if isinstance(value, aio.Iteration):
        return _items_of(_awaited(value.__aenter__()))
    return tuple(map(adapted, value)) if type(value) is tuple else value


def _async(value):
    return value.aio if isinstance(value, _Adapter) else value


class _AdapterType(abc.ABCMeta):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(getattr(aio, cls.__name__), name)


class _Adapter(metaclass=_AdapterType):
    def __init__(self, form):
        self.aio = form

    def __getattr__(self, name):
        if name.startswith("_"):  # For the tests that look inside.
            return getattr(self.aio._blocking, name)
        member = getattr(self.aio, name)
        return functools.partial(self._call, name) if inspect.ismethod(member) else adapted(member)

    def _call(self, name, /, *args, **kwargs):
        keywords = {key: _async(value) for key, value in kwargs.items()}
        outcome = adapted(getattr(self.aio, name)(*map(_async, args), **keywords))
        if type(outcome) is tuple:
            return tuple(map(self._keeping_identity, outcome))
        return self._keeping_identity(outcome)

    def _keeping_identity(self, outcome):
        return self if _async(outcome) is self.aio else outcome

    def __reduce__(self):
        return adapted, (self.aio,)

    def __repr__(self):
        return repr(self.aio._blocking)

    def __enter__(self):
        return self._call("__aenter__")

    def __exit__(self, *failure):
        return self._call("__aexit__", *failure)


class _Collection(_Adapter):
    def __contains__(self, item):
        return self.contains(item)

    def __iter__(self):
        return self._call("__aiter__")


class Client(_Collection):
    def __getitem__(self, name):
        return self._call("__getitem__", name)


class KeysView(_Collection, tdserve.KeysView):
    """The operators of a set are the base's, which work on the keys that this gives them."""

    def __iter__(self):
        return iter(_awaited(self.aio))

    def __len__(self):
        return self.length()


class RemoteTensorDict(_Collection):
    def __getitem__(self, index):
        try:
            view_or_entry = self.aio[index]
        except TypeError as error:
            if "needs the batch size" not in str(error):
                raise
            return self.index(index)
        return self if view_or_entry is self.aio else adapted(view_or_entry)

    def __setitem__(self, index, item):
        (self.set if is_key(index) else self.set_rows)(index, item)

    def __delitem__(self, key):
        self.del_(key)

    def __len__(self):
        return self.length()

    def __bool__(self):
        return bool(self.aio)

    def __repr__(self):
        return self.describe()

    def _as_data(self):
        return self.aio._as_data()


class Work(RemoteTensorDict):
    pass


class Replay(RemoteTensorDict):
    pass


class Groups(_Adapter, collections.abc.Sequence):
    def __len__(self):
        return len(self.aio)

    def __getitem__(self, index):
        return adapted(self.aio[index])


class Queue(_Adapter):
    pass


class Pipeline(_Adapter):
    pass


_ADAPTERS = {
    getattr(aio, adapter.__name__): adapter
    for adapter in [Client, Groups, KeysView, Pipeline, Queue, RemoteTensorDict, Replay, Work]
}


def connect(*args, **kwargs):
    return Client(aio.connect(*args, **kwargs))


def stand_in_for_the_blocking_client():
    tdserve.connect = connect
    for adapter in _ADAPTERS.values():
        setattr(tdserve, adapter.__name__, adapter)
