"""The command line, on a directory that nothing else holds. Its times include starting and opening the bus."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from . import processes
from .agent import encode
from .interface import LANES, Answer, Interface, Object, Seen, message


class Command(Interface):
    def ask(self, *arguments: object, input: bytes = b"") -> list[Object]:
        return [json.loads(line) for line in processes.run(self.directory, *arguments, input=input).splitlines()]

    def publish(self, messages: list[Object]) -> None:
        self.ask("publish", input=b"\n".join(map(encode, messages)))

    def work(self, agents: int = 1, concurrency: int = LANES, answer: Answer = "complete") -> Seen:
        # Without a server, the first agent to finish would take the bus from under the others.
        with processes.serving(self.directory) if agents > 1 else contextlib.nullcontext():
            return processes.work(self.directory, agents, concurrency, answer)

    def counts(self) -> Object:
        return dict(self.ask("status")[0]["messages"])

    def show(self, id: str) -> Object:
        return self.ask("show", id)[0]

    def append(self, payloads: list[Object]) -> None:
        # No command writes a context, so an agent's completions do.
        self.publish([message(payload, is_ordered=True, is_sticky=True) for payload in payloads])
        self.work(answer="append")

    def contexts(self, conversations: Sequence[str]) -> list[Object]:
        return [self.ask("context", conversation)[0] for conversation in conversations]

    def put(self, contents: list[bytes]) -> list[Object]:
        return [self.ask("artifact", "put", n, input=content)[0] for n, content in enumerate(contents)]

    def get(self, count: int) -> list[bytes]:
        return [processes.run(self.directory, "artifact", "get", n) for n in range(count)]

    def dead(self) -> list[Object]:
        return self.ask("dead", "list")

    def redrive(self, ids: list[str]) -> None:
        self.ask("dead", "redrive", "--all")

    def record(self, ids: list[str], corpus: Path) -> None:
        self.ask("record", "--output", corpus)

    def import_chats(self, transcripts: Path, corpus: Path) -> Object:
        return self.ask("import", "openai-chat", transcripts, "--output", corpus)[0]

    def replay(self, corpus: Path) -> Object:
        program = processes.program("complete", corpus.with_suffix(".log"))
        return self.ask("replay", corpus, "--agent", "agent-0", "--concurrency", LANES, "--", *program)[0]

    def verify(self) -> Object:
        return self.ask("verify")[0]

    def backup(self, destination: Path) -> Object:
        return self.ask("backup", destination)[0]
