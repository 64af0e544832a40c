"""What a scenario may ask of a way to reach the bus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

#: How many callers, conversations and order keys there are. Item `n` is in lane `n % LANES`, and a lane goes in order.
LANES = 8

Object: TypeAlias = dict[str, Any]
Answer: TypeAlias = Literal["complete", "fail", "append"]
#: For each agent, the number and size of each payload that it got, in order.
Seen: TypeAlias = list[list[tuple[int, int]]]


class Interface:
    """An open bus. It leaves out the methods for the features that it `lacks`."""

    lacks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def close(self) -> None:
        """Lets go of the directory."""

    def publish(self, messages: list[Object]) -> None:
        raise NotImplementedError

    def work(self, agents: int = 1, concurrency: int = LANES, answer: Answer = "complete") -> Seen:
        """Runs agents that offer `work` and subscribe to `news`, until nothing is left for them."""
        raise NotImplementedError

    def counts(self) -> Object:
        """How many messages are in each state."""
        raise NotImplementedError

    def show(self, id: str) -> Object:
        raise NotImplementedError

    def append(self, payloads: list[Object]) -> None:
        """Adds each to the `turns` of its lane's conversation."""
        raise NotImplementedError

    def contexts(self, conversations: Sequence[str]) -> list[Object]:
        raise NotImplementedError

    def put(self, contents: list[bytes]) -> list[Object]:
        """Stores artifacts, named by their numbers."""
        raise NotImplementedError

    def get(self, count: int) -> list[bytes]:
        raise NotImplementedError

    def dead(self) -> list[Object]:
        raise NotImplementedError

    def redrive(self, ids: list[str]) -> None:
        raise NotImplementedError

    def record(self, ids: list[str], corpus: Path) -> None:
        raise NotImplementedError

    def import_chats(self, transcripts: Path, corpus: Path) -> Object:
        raise NotImplementedError

    def replay(self, corpus: Path) -> Object:
        raise NotImplementedError

    def verify(self) -> Object:
        raise NotImplementedError

    def backup(self, destination: Path) -> Object:
        raise NotImplementedError


def message(payload: Object, *, is_topic: bool = False, is_sticky: bool = False, is_ordered: bool = False) -> Object:
    target = {"type": "topic", "name": "news"} if is_topic else {"type": "capability", "name": "work"}
    whole, lane = {"id": str(payload["n"]), "target": target, "payload": payload}, str(payload["n"] % LANES)
    if is_sticky:
        whole["context_ref"] = {"conversation_id": lane}
    if is_ordered:
        whole["order_key"] = lane
    return whole
