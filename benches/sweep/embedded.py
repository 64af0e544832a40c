"""The Python package, holding the directory itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tapebus
from tapebus import testing

from .agent import weigh
from .interface import LANES, Answer, Interface, Object, Seen

T = TypeVar("T")

# Each failure that is asked for would be logged.
logging.getLogger("tapebus").setLevel(logging.ERROR)


class Embedded(Interface):
    lacks = ("record", "import")

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.loop = asyncio.new_event_loop()
        self.wait = self.loop.run_until_complete
        self.bus = self.wait(tapebus.Bus(directory, share=False))

    def close(self) -> None:
        if not self.loop.is_closed():
            self.wait(self.bus.close())
            self.loop.close()

    def each(self, count: int, call: Callable[[int], Awaitable[T]]) -> list[T]:
        results: list[Any] = [None] * count

        async def lane(first: int) -> None:
            for n in range(first, count, LANES):
                results[n] = await call(n)

        self.wait(asyncio.gather(*(self.loop.create_task(lane(first)) for first in range(LANES))))
        return results

    def publish(self, messages: list[Object]) -> None:
        def send(n: int) -> Awaitable[Object]:
            fields = dict(messages[n])
            return self.bus.publish(fields.pop("target"), **fields)

        self.each(len(messages), send)

    def work(self, agents: int = 1, concurrency: int = LANES, answer: Answer = "complete") -> Seen:
        seen: Seen = [[] for _ in range(agents)]
        team = [_agent(number, concurrency, answer, log) for number, log in enumerate(seen)]
        self.wait(tapebus.serve(self.bus, *team, drain=True))
        return seen

    def counts(self) -> Object:
        return dict(self.wait(self.bus.status())["messages"])

    def show(self, id: str) -> Object:
        return self.wait(self.bus.show(id))

    def append(self, payloads: list[Object]) -> None:
        self.each(
            len(payloads), lambda n: self.bus.write_context(str(n % LANES), n // LANES, append={"turns": [payloads[n]]})
        )

    def contexts(self, conversations: Sequence[str]) -> list[Object]:
        return self.each(len(conversations), lambda n: self.bus.context(conversations[n]))

    def put(self, contents: list[bytes]) -> list[Object]:
        return self.each(len(contents), lambda n: self.bus.put_artifact(str(n), contents[n]))

    def get(self, count: int) -> list[bytes]:
        return self.each(count, lambda n: self.bus.read_artifact(str(n)))

    def dead(self) -> list[Object]:
        async def listed() -> list[Object]:
            return [report async for report in self.bus.messages(dead=True)]

        return self.wait(listed())

    def redrive(self, ids: list[str]) -> None:
        self.each(len(ids), lambda n: self.bus.redrive(ids[n]))

    def replay(self, corpus: Path) -> Object:
        return testing.replay(corpus, _agent(0, LANES, "complete", []), concurrency=LANES)

    def verify(self) -> Object:
        return dict(self.wait(self.bus.call("verify")))

    def backup(self, destination: Path) -> Object:
        return dict(self.wait(self.bus.call("backup", destination=str(destination))))


def _agent(number: int, concurrency: int, answer: Answer, log: list[tuple[int, int]]) -> tapebus.Agent:
    agent = tapebus.Agent(f"agent-{number}", "work", subscriptions="news", concurrency=concurrency)

    @agent.handler
    async def handle(task: tapebus.Task) -> int:
        log.append((task.payload["n"], size := weigh(task.payload)))
        if answer == "fail":
            raise tapebus.Permanent("as asked")
        return size

    return agent
