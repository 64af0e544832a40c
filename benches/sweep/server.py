"""HTTP, over a keep-alive connection for each lane. No route takes a delivery, so `tapebus work` runs the agents."""

import contextlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeVar

from . import processes
from .agent import encode
from .interface import LANES, Answer, Interface, Object, Seen

T = TypeVar("T")


class Http(Interface):
    lacks = ("dead fail", "import", "replay", "backup", "index rebuild")

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.stack = contextlib.ExitStack()
        url, token = self.stack.enter_context(processes.serving(directory))
        self.headers = {"Authorization": f"Bearer {token}"}
        self.connections = [HTTPConnection(url.removeprefix("http://"), timeout=300) for _ in range(LANES)]
        self.stack.callback(self.hang_up)

    def close(self) -> None:
        self.stack.close()

    def hang_up(self) -> None:
        for connection in self.connections:
            connection.close()

    def fetch(self, method: str, path: str, body: bytes | None = None, n: int = 0) -> bytes:
        connection = self.connections[n % LANES]
        connection.request(method, f"/v1/{path}", body, self.headers)
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(f"{method} {path} gave {response.status}: {content[:500]!r}")
        return content

    def ask(self, method: str, path: str, body: bytes | None = None, n: int = 0) -> Object:
        return dict(json.loads(self.fetch(method, path, body, n)))

    def each(self, count: int, call: Callable[[int], T]) -> list[T]:
        results: list[Any] = [None] * count

        def lane(first: int) -> None:
            results[first::LANES] = [call(n) for n in range(first, count, LANES)]

        with ThreadPoolExecutor(LANES) as threads:
            list(threads.map(lane, range(LANES)))
        return results

    def publish(self, messages: list[Object]) -> None:
        self.each(len(messages), lambda n: self.fetch("POST", "messages", encode(messages[n]), n))

    def work(self, agents: int = 1, concurrency: int = LANES, answer: Answer = "complete") -> Seen:
        # A slow drain would outlast the server's patience with idle connections. They open again on use.
        self.hang_up()
        return processes.work(self.directory, agents, concurrency, answer)

    def counts(self) -> Object:
        return dict(self.ask("GET", "status")["messages"])

    def append(self, payloads: list[Object]) -> None:
        def write(n: int) -> None:
            body = {"expected_version": n // LANES, "change": {"append": {"turns": [payloads[n]]}}}
            self.fetch("POST", f"contexts/{n % LANES}", encode(body), n)

        self.each(len(payloads), write)

    def contexts(self, conversations: Sequence[str]) -> list[Object]:
        return self.each(len(conversations), lambda n: self.ask("GET", f"contexts/{conversations[n]}", n=n))

    def put(self, contents: list[bytes]) -> list[Object]:
        return self.each(len(contents), lambda n: self.ask("PUT", f"artifacts/{n}", contents[n], n))

    def get(self, count: int) -> list[bytes]:
        return self.each(count, lambda n: self.fetch("GET", f"artifacts/{n}", n=n))

    def dead(self) -> list[Object]:
        reports: list[Object] = []
        after = 0
        while after is not None:
            page = self.ask("GET", f"messages?select=dead&after={after}")
            reports += page["reports"]
            after = page["next"]
        return reports

    def redrive(self, ids: list[str]) -> None:
        self.each(len(ids), lambda n: self.fetch("POST", f"dead/{ids[n]}/redrive", n=n))

    def record(self, ids: list[str], corpus: Path) -> None:
        # The route records one trace, and each task is its own.
        with corpus.open("wb") as out:
            out.writelines(self.each(len(ids), lambda n: self.fetch("GET", f"traces/{ids[n]}/corpus", n=n)))

    def verify(self) -> Object:
        return self.ask("POST", "verify")
