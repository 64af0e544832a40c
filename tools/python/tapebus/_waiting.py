"""Waiting for native calls and for functions: on an event loop, or by blocking a thread."""

import asyncio
import contextvars
import inspect
import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar

from . import _native as native
from ._errors import exception


class Port:
    """An event loop's end of the bus. Each event goes to the future or the listener that has its token."""

    _of_loop: ClassVar["weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Port]"] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.native = native.Port()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[Any]] = {}
        self.listeners: dict[int, Callable[[Any], None]] = {}

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> "Port":
        port = cls._of_loop.get(loop)
        if port is None:
            port = cls._of_loop[loop] = cls()
            loop.add_reader(port.native.fileno(), port._drain)
        return port

    def _drain(self) -> None:
        for token, event in self.native.drain():
            if (future := self.futures.pop(token, None)) is not None:
                if not future.done():
                    future.set_result(event)
            elif listener := self.listeners.get(token):
                listener(event)


class Waiter:
    """Waits on the running event loop."""

    async def settle(self, call: Callable[..., native.Pending], *arguments: Any) -> Any:
        loop = asyncio.get_running_loop()
        port, future = Port.of(loop), loop.create_future()
        pending, token = refusing(call, *arguments), next(port.tokens)
        port.futures[token] = future
        if pending.start(port.native, token):
            loop.call_soon(port.native.flush)
        try:
            outcome = await future
        except asyncio.CancelledError:
            pending.cancel()
            port.futures.pop(token, None)
            raise
        if isinstance(outcome, native.Refusal):
            raise exception(*outcome.args)
        return outcome

    async def run(self, work: Callable[[], Any]) -> Any:
        """A plain function gets a thread, so that it cannot hold the loop up."""
        result = work() if inspect.iscoroutinefunction(work) else await asyncio.wrap_future(THREADS.submit(work))
        return await result if inspect.isawaitable(result) else result


class Blocker(Waiter):
    """Waits by blocking, so a coroutine that awaits only this never suspends."""

    async def settle(self, call: Callable[..., native.Pending], *arguments: Any) -> Any:
        return refusing(refusing(call, *arguments).wait)

    async def run(self, work: Callable[[], Any]) -> Any:
        result = work()
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def refusing(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except native.Refusal as refusal:
        raise exception(*refusal.args) from None


class Threads:
    """As many threads as there is work for. A fixed pool could fill with handlers that wait for their own tools,
    and the standard one keeps a program from ending while a handler blocks."""

    IDLE_SECONDS = 30

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], contextvars.Context, Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._work.put((future, contextvars.copy_context(), work))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="tapebus-handler", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._do(*self._work.get(timeout=self.IDLE_SECONDS))
                self._idle.release()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    @staticmethod
    def _do(future: Future[Any], context: contextvars.Context, work: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(work))
            except StopIteration as error:
                # An asyncio future cannot hold one.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:  # noqa: BLE001
                future.set_exception(error)


THREADS, ASYNC, BLOCKING = Threads(), Waiter(), Blocker()
