"""Running agents. The Rust harness decides; this starts and stops the functions that it asks for."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from . import _native as native
from ._agent import Agent
from ._blocking import BlockingBus
from ._bus import Bus
from ._errors import Error, Failure, Parked, describe
from ._functions import Function
from ._json import dumps, storable
from ._messages import Completion, context_change
from ._task import Task
from ._waiting import ASYNC, THREADS, Port, refusing

log = logging.getLogger("tapebus")


class Jobs:
    """The handlers and tools of some agents, on the running event loop."""

    def __init__(self, agents: Sequence[Agent], drain: bool) -> None:
        if not agents or not all(isinstance(agent, Agent) for agent in agents):
            raise TypeError("expected one or more agents")
        self._loop = asyncio.get_running_loop()
        self._port = Port.of(self._loop)
        self._tokens: list[int] = []
        self._running: dict[int, tuple[Task, asyncio.Task[None]]] = {}
        declarations = dumps([agent._declaration(self._listen) for agent in agents])
        self.team: native.Team = refusing(native.Team, declarations, self._port.native, drain)

    def _listen(self, function: Function) -> int:
        self._tokens.append(token := next(self._port.tokens))
        self._port.listeners[token] = functools.partial(self._hear, function)
        return token

    def _hear(self, function: Function, job: native.Job | int) -> None:
        if isinstance(job, int):
            self._stop(job)
        else:
            task = Task(job.task(), function.waiter)
            self._running[job.number] = task, self._loop.create_task(self._work(function, job, task))

    def _stop(self, number: int) -> None:
        if running := self._running.pop(number, None):
            running[0].cancelled = True
            running[1].cancel()

    def close(self) -> None:
        for token in self._tokens:
            self._port.listeners.pop(token, None)
        for number in list(self._running):
            self._stop(number)

    async def _work(self, function: Function, job: native.Job, task: Task) -> None:
        try:
            result, extras = await function.call(task), None
            if isinstance(result, Completion):
                change = context_change(result.state, result.append)
                result, extras = result.result, storable({"send": list(result.send), "context": change})
            if refusing(job.complete, storable(result), extras):
                self._loop.call_soon(self._port.native.flush)
        except Parked:
            pass
        except KeyboardInterrupt:
            # It ends the loop, and is no fault of this task's for asyncio to report.
            self._running[job.number][1].add_done_callback(asyncio.Task.exception)
            raise
        except BaseException as error:
            # A loop that is shutting down cancels all its tasks at once. The one that serves gets its turn first.
            await asyncio.sleep(0)
            if not task.cancelled:
                job.fail(dumps(describe(error)))
                self._port.native.flush()
                log.warning("%s failed: %r", function.name, error, exc_info=not isinstance(error, Failure | Error))
        finally:
            self._running.pop(job.number, None)

    async def serve(self, bus: native.Bus) -> None:
        try:
            await ASYNC.settle(self.team.run, bus)
        finally:
            self.close()


async def serve(bus: Bus, *agents: Agent, drain: bool = False) -> None:
    """Runs agents until the bus closes, or with `drain` until nothing for them is unfinished.

    Cancelling it is a clean shutdown: what they hold goes back at no attempt's cost.
    """
    await Jobs(agents, drain).serve(bus._native)


def run(*agents: Agent, bus: str | os.PathLike[str] | None = None, drain: bool = False) -> None:
    """A program's main loop: opens the bus at this address, as `Bus` does, and runs the agents.

    Ctrl-C ends it at once, at no attempt's cost. A first SIGTERM lets the handlers finish.
    """

    is_finishing = False

    async def main(opened: BlockingBus) -> None:
        jobs = Jobs(agents, drain)

        def finish(*_: object) -> None:
            nonlocal is_finishing
            if is_finishing:
                raise KeyboardInterrupt
            is_finishing = True
            jobs.team.finish()

        with _handling(signal.SIGTERM, finish):
            await jobs.serve(opened._twin._native)

    # With a handler of our own in place asyncio installs none, so Ctrl-C also stops code that blocks the loop.
    interrupt = functools.partial(signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _handling(signal.SIGINT, interrupt):
        while True:
            with BlockingBus(bus) as opened:
                asyncio.run(main(opened))
                # If the program that held the directory has gone, it is ours or another's now.
                if is_finishing or refusing(opened._twin._native.is_orphaned().wait) != "true":
                    return


@contextlib.contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


class running:
    """Runs agents for the length of a `with` or an `async with` block."""

    def __init__(self, bus: Bus | BlockingBus, *agents: Agent) -> None:
        self._bus = (bus if isinstance(bus, Bus) else bus._twin)._native
        self._agents = agents

    async def __aenter__(self) -> None:
        jobs = Jobs(self._agents, drain=False)
        refusing(jobs.team.check, self._bus)
        self._serving = asyncio.create_task(jobs.serve(self._bus))
        self._serving.add_done_callback(_report)

    async def __aexit__(self, *_: object) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        if not self._serving.cancelled():
            self._serving.result()

    def __enter__(self) -> None:
        started: Future[None] = Future()
        self._leave: Future[None] = Future()

        async def main() -> None:
            async with self:
                started.set_result(None)
                await asyncio.wrap_future(self._leave)

        self._left = THREADS.submit(lambda: asyncio.run(main()))
        first, _ = wait([started, self._left], return_when=FIRST_COMPLETED)
        first.pop().result()

    def __exit__(self, *_: object) -> None:
        self._leave.set_result(None)
        self._left.result()


def _report(serving: asyncio.Task[None]) -> None:
    """The block may be waiting for these agents, and so not get to hear of it."""
    if not serving.cancelled() and (error := serving.exception()):
        log.error("the agents have stopped: %s", error)
