"""Sends small calls without waiting for their replies."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from google.protobuf.message import Message

from tdserve._errors import CALL_FAILURES, UnavailableError
from tdserve._transport._connection import Connection, method_of
from tdserve._transport._lane_call import LaneCall
from tdserve._transport._request_size import serialized


class UnawaitedCalls:
    """Each `send` reads the reply of the one before, which has usually arrived by then.

    On a lane that takes no thread. Waking one, and passing it the interpreter's lock, costs a
    learner more than the call does. The calls must be harmless to repeat. Thread-safe, and for one
    process. The last call is seen to its end when this is dropped, or the process exits.
    """

    def __init__(self, connection: Connection, response_type: type[Message]) -> None:
        self._connection = connection
        self._response_type = response_type
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "tdserve unawaited")  # Starts only without a lane.
        self._unfinished: list[Callable[[], object]] = []  # At most one.
        weakref.finalize(self, _finish_quietly, self._unfinished, os.getpid())

    def send(self, request: Message) -> None:
        """Raises the failure of the call before, after it has sent this one."""
        with self._lock:
            try:
                if self._unfinished:
                    self._unfinished.pop()()
            finally:
                self._unfinished.append(self._start(request))

    def _start(self, request: Message) -> Callable[[], object]:
        data = serialized(request)
        call_and_wait = partial(self._connection.unary, request, self._response_type)
        with contextlib.suppress(UnavailableError):  # The thread then retries, as any call does.
            timeout = self._connection.settings.timeout
            if (
                call := self._connection.lane_call(self._response_type, timeout, False)
            ) is not None:
                with contextlib.ExitStack() as on_failure:
                    on_failure.enter_context(call)
                    call.send(method_of(self._response_type), (), data)
                    on_failure.pop_all()
                return partial(_read_reply, call, call_and_wait)
        return self._thread.submit(call_and_wait).result


def _read_reply(call: LaneCall, call_again: Callable[[], object]) -> None:
    call.restart_clocks()
    try:
        with call:
            call.only_message()
    except UnavailableError:
        call_again()


def _finish_quietly(unfinished: list[Callable[[], object]], pid: int) -> None:
    if unfinished and pid == os.getpid():
        with contextlib.suppress(*CALL_FAILURES):
            unfinished.pop()()
