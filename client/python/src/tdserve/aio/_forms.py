"""Makes the methods of the async classes from those of the blocking ones.

An async object holds the blocking one that does its work, and that has a LoopConnection. So each
call, its arguments and its documentation are written once.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    TypeVar,
    overload,
)

from tdserve import _scheduling
from tdserve.aio._connection import NoCalls
from tdserve.aio._runner import END, Runner, run

_P = ParamSpec("_P")
_T = TypeVar("_T")

_HANDLE_AS_DATA = "this call is not awaited, so it cannot download a handle; fetch that first"


class AsyncForm:
    """The base of the async classes. Each names the blocking class that it is the form of."""

    _forms: ClassVar[dict[type, type["AsyncForm"]]] = {}

    def __init__(self, blocking: Any) -> None:
        self._blocking = blocking

    def __init_subclass__(cls, of: type | None = None) -> None:
        if of is not None:
            cls._forms[of] = cls
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and hasattr(member, "__wrapped__"):
                member.__name__, member.__qualname__ = name, f"{cls.__qualname__}.{name}"
                member.__module__ = cls.__module__

    def _wrap(self, outcome: Any) -> Any:
        if outcome is self._blocking:
            return self
        if type(outcome) is tuple:
            return tuple(map(self._wrap, outcome))
        form = self._forms.get(type(outcome))
        return outcome if form is None else form(outcome)

    def _bind(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
        keywords = {name: _unwrap(value) for name, value in kwargs.items()}
        return partial(method, self._blocking, *map(_unwrap, args), **keywords)


class Iteration(AsyncIterator[_T]):
    """What `batches` returns, for `async for` in one task. An error or a cancellation ends it.

    It pins its version, and checks its arguments, when the first item is asked for or an
    `async with` block begins. Leaving that block, or dropping this, frees what it holds.

    Example:
        >>> remote = await client.put("data", {"step": torch.arange(3)}, batch_size=[3])
        >>> async with remote.batches(2) as batches:
        ...     await client.delete("data")
        ...     print([batch["step"] async for batch in batches])
        [tensor([0, 1]), tensor([2])]
    """

    def __init__(self, start: Callable[[], Iterator[Any]], wrap: Callable[[Any], _T]) -> None:
        self._start = start
        self._wrap = wrap
        self._items: Iterator[Any] | None = None

    async def __anext__(self) -> _T:
        item = END
        try:
            item = await run(lambda: next(self._started(), END))
        finally:
            if item is END:
                self._end()
        if item is END:
            raise StopAsyncIteration
        return self._wrap(item)

    async def __aenter__(self) -> "Iteration[_T]":
        await run(self._started)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()

    async def aclose(self) -> None:
        """Ends it, and frees its snapshot and the batches that it has fetched ahead.

        Example:
            >>> batches = (await client.put("data", {}, batch_size=[3])).batches(2)
            >>> await batches.aclose()
            >>> [batch async for batch in batches]
            []
        """
        self._end()

    if not TYPE_CHECKING:  # Or a type checker would accept the mistake.

        def __iter__(self) -> NoReturn:
            raise TypeError("`for` cannot be awaited; use `async for`")

    def _started(self) -> Iterator[Any]:
        if self._items is None:
            self._items = self._start()
        return self._items

    def _end(self) -> None:
        self._items = iter(())


class AsyncContext(AsyncForm):
    async def __aenter__(self: _T) -> _T:
        self._blocking.__enter__()  # type: ignore[attr-defined]
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await run(self._leave, *failure)

    if not TYPE_CHECKING:  # Or a type checker would accept the mistake.

        def __enter__(self, *_: object) -> NoReturn:
            raise TypeError("`with` cannot be awaited; use `async with`")

        __exit__ = __enter__

    def _leave(self, *failure: Any) -> None:
        with _scheduling.uninterrupted():  # Or a lock might stay, or finished work go back.
            self._blocking.__exit__(*failure)


def _unwrap(value: Any) -> Any:
    return value._blocking if isinstance(value, AsyncForm) else value


def _documented(form: Any, source: Any, remark: str = "") -> Any:
    functools.update_wrapper(form, source)
    form.__doc__ = _doc_of(source, remark)
    return form


def _doc_of(source: Any, remark: str) -> str:
    text = inspect.getdoc(source) or ""
    remark = f"{remark}\n\n" if remark else ""
    return text.replace("Example:", f"{remark}Example, as the blocking client has it:")


def awaitable(
    method: Callable[Concatenate[Any, _P], _T],
    *,
    undo: Callable[[Any], object] | None = None,
    is_irreplaceable: bool = False,
    needs_thread: bool = False,
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """For a method that may make calls. `Runner.run` describes the first two options."""

    async def form(self: AsyncForm, /, *args: Any, **kwargs: Any) -> Any:
        runner, code = Runner(), self._bind(method, args, kwargs)
        if needs_thread:
            code = partial(runner.on_own_thread, code)
        return self._wrap(await runner.run(code, undo, is_irreplaceable))

    return _documented(form, method)  # type: ignore[no-any-return]


def immediate(
    method: Callable[Concatenate[Any, _P], _T], refusal: str = _HANDLE_AS_DATA
) -> Callable[Concatenate[Any, _P], _T]:
    """For a method that makes no call. If its arguments need one, it raises TypeError."""
    no_calls = NoCalls(refusal)

    def form(self: AsyncForm, /, *args: Any, **kwargs: Any) -> Any:
        token = _scheduling.current.set(no_calls)
        try:
            return self._wrap(self._bind(method, args, kwargs)())
        finally:
            _scheduling.current.reset(token)

    return _documented(form, method)  # type: ignore[no-any-return]


def iterated(
    method: Callable[Concatenate[Any, _P], Iterator[_T]],
) -> Callable[Concatenate[Any, _P], Iteration[_T]]:
    """For a method that returns an iterator. It runs when the iteration begins."""

    def form(self: AsyncForm, /, *args: Any, **kwargs: Any) -> Any:
        return Iteration(self._bind(method, args, kwargs), self._wrap)

    return _documented(form, method, "Use it with `async for`.")  # type: ignore[no-any-return]


def refused(operation: str, instead: str) -> Callable[..., NoReturn]:
    """For an operator that would make a call, which Python gives no way to await."""

    def form(self: AsyncForm, *_: object) -> NoReturn:
        raise TypeError(f"{operation} cannot be awaited; use `{instead}`")

    form.__doc__ = f"Raises TypeError. Use `{instead}`."
    return form


class Returning(Generic[_T]):
    """Tells a type checker which async class a method returns, in place of the blocking one."""

    @classmethod
    def awaitable(
        cls, method: Callable[Concatenate[Any, _P], Any], **options: Any
    ) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
        return awaitable(method, **options)

    @classmethod
    def immediate(
        cls, method: Callable[Concatenate[Any, _P], Any]
    ) -> Callable[Concatenate[Any, _P], _T]:
        return immediate(method)


class Unread(Generic[_T]):
    """A value that each `await` asks the server for. Unlike a coroutine, it is never true."""

    def __init__(self, what: str, read: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        self._what = what
        self._read = read

    def __await__(self) -> Generator[Any, None, _T]:
        return self._read().__await__()

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self._what} asks the server, so it must be awaited")

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Unread) else bool(self)

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # Or a type checker would accept the mistakes.

        def __getitem__(self, _: object) -> NoReturn:
            self.__bool__()

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(name)
            raise AttributeError(
                f"{self._what} asks the server, so it must be awaited, as in `(await ...).{name}`"
            )

    def __repr__(self) -> str:
        return f"<{self._what}, to be awaited>"


class Known(Generic[_T]):
    """The form of a property that makes no call."""

    def __init__(self, source: Any = None) -> None:
        self.__doc__ = _doc_of(source, "") if source else None

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, form: None, _: type) -> "Known[_T]": ...
    @overload
    def __get__(self, form: AsyncForm, _: type) -> _T: ...
    def __get__(self, form: AsyncForm | None, _: type) -> Any:
        return self if form is None else self._read(form)

    def __set__(self, form: AsyncForm, _: NoReturn) -> None:
        raise AttributeError(f"{self._name} cannot be set")

    def _read(self, form: AsyncForm) -> Any:
        return form._wrap(getattr(form._blocking, self._name))


class Awaited(Known[Unread[_T]]):
    """The form of a property that makes a call."""

    def __init__(self, source: Any) -> None:
        self.__doc__ = _doc_of(source, "It must be awaited.")

    def _read(self, form: AsyncForm) -> Unread[_T]:
        return Unread(f"`{self._name}`", partial(run, getattr, form._blocking, self._name))
