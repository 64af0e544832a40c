"""One run of a scenario: its payloads, its clock and its checks."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .agent import weigh
from .interface import Object


@dataclass
class Timing:
    count: int
    size: int
    seconds: float


class Trial:
    def __init__(self, scratch: Path, bodies: list[object], wanted: list[str]) -> None:
        self.scratch, self.wanted = scratch, wanted
        self.payloads: list[Object] = [{"n": n, "body": body} for n, body in enumerate(bodies)]
        self.sizes = [weigh(payload) for payload in self.payloads]
        self.count, self.size = len(self.sizes), sum(self.sizes)
        self.timings: dict[str, Timing] = {}

    @contextlib.contextmanager
    def timing(self, feature: str, count: int | None = None, size: int | None = None) -> Iterator[None]:
        """By default, the block is one operation on each payload."""
        started = time.perf_counter()
        yield
        self.timings[feature] = Timing(count or self.count, size or self.size, time.perf_counter() - started)


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r:.200}, found {found!r:.200}")
