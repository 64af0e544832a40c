"""The same calls without asyncio. Each runs its async twin, which never suspends when its waiter blocks."""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from typing_extensions import Self

from ._bus import Bus
from ._messages import Object
from ._task import Task
from ._waiting import BLOCKING

P = ParamSpec("P")
R = TypeVar("R")


def _drive(call: Awaitable[R]) -> R:
    try:
        next(call.__await__())
    except StopIteration as returned:
        result: R = returned.value
        return result
    raise AssertionError("a blocking call suspended")


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **named: P.kwargs) -> R:
        return _drive(method(self._twin, *arguments, **named))

    return call


def _iterator(method: Callable[Concatenate[Any, P], AsyncIterator[R]]) -> Callable[Concatenate[Any, P], Iterator[R]]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **named: P.kwargs) -> Iterator[R]:
        items = method(self._twin, *arguments, **named)
        while True:
            try:
                yield _drive(anext(items))
            except StopAsyncIteration:
                return

    return call


class BlockingBus:
    """A `Bus` whose calls block. It is open once it is made, and any thread may use it."""

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        token: str | None = None,
        namespace: str | None = None,
        share: bool = True,
    ) -> None:
        self._twin = Bus(address, token=token, namespace=namespace, share=share)
        self._twin._waiter = BLOCKING
        _drive(self._twin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_replay(self) -> bool:
        return self._twin.is_replay

    close = _blocking(Bus.close)
    call = _blocking(Bus.call)
    publish = _blocking(Bus.publish)
    publish_all = _blocking(Bus.publish_all)
    request = _blocking(Bus.request)
    outcome = _blocking(Bus.outcome)
    signal = _blocking(Bus.signal)
    watch = _iterator(Bus.watch)
    show = _blocking(Bus.show)
    messages = _iterator(Bus.messages)
    status = _blocking(Bus.status)
    trace = _blocking(Bus.trace)
    stats = _blocking(Bus.stats)
    agents = _blocking(Bus.agents)
    cancel = _blocking(Bus.cancel)
    dead_letter = _blocking(Bus.dead_letter)
    redrive = _blocking(Bus.redrive)
    redrive_all = _blocking(Bus.redrive_all)
    discard = _blocking(Bus.discard)
    control = _blocking(Bus.control)
    say = _blocking(Bus.say)
    erase = _blocking(Bus.erase)
    context = _blocking(Bus.context)
    write_context = _blocking(Bus.write_context)
    open_scope = _blocking(Bus.open_scope)
    close_scope = _blocking(Bus.close_scope)
    put_artifact = _blocking(Bus.put_artifact)
    read_artifact = _blocking(Bus.read_artifact)


class BlockingTask:
    """A `Task` whose calls block, as a plain `def` handler gets it."""

    def __init__(self, twin: Task) -> None:
        self._twin = twin

    @property
    def message(self) -> Object:
        return self._twin.message

    @property
    def payload(self) -> Any:
        return self._twin.payload

    @property
    def attempt(self) -> int:
        return self._twin.attempt

    @property
    def key(self) -> str:
        return self._twin.key

    @property
    def cancelled(self) -> bool:
        return self._twin.cancelled

    @functools.cached_property
    def bus(self) -> BlockingBus:
        bus = BlockingBus.__new__(BlockingBus)
        bus._twin = self._twin.bus
        return bus

    send = _blocking(Task.send)
    request = _blocking(Task.request)
    broadcast = _blocking(Task.broadcast)
    reply = _blocking(Task.reply)
    open_scope = _blocking(Task.open_scope)
    call_tool = _blocking(Task.call_tool)
    step = _blocking(Task.step)
    wait_for = _blocking(Task.wait_for)
    chat = _blocking(Task.chat)
    recall = _blocking(Task.recall)
    condense = _blocking(Task.condense)
    context = _blocking(Task.context)
    stream = _blocking(Task.stream)
    extend = _blocking(Task.extend)
    report_state = _blocking(Task.report_state)
