"""Running the `tapebus` on the PATH: a command, a server, or agents."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import agent
from .interface import Answer, Seen

# The caller's token or namespace would be for some other bus.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TAPEBUS_")}


def run(directory: Path, *arguments: object, input: bytes = b"") -> bytes:
    command = ["tapebus", "--json", "--bus", str(directory), *map(str, arguments)]
    ended = subprocess.run(command, input=input, capture_output=True, env=ENVIRONMENT, timeout=300, check=False)
    if ended.returncode:
        raise RuntimeError(f"tapebus {arguments[0]} exited with {ended.returncode}: {ended.stderr[-500:]!r}")
    return ended.stdout


@contextlib.contextmanager
def serving(directory: Path) -> Iterator[tuple[str, str]]:
    """Gives the server's URL, and an admin's token."""
    command = ["tapebus", "--json", "--bus", str(directory), "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as server:
        try:
            if not (server.stdout and server.stdout.readline()):
                raise RuntimeError("tapebus serve did not start")
            found = json.loads((directory / "server.json").read_bytes())
            yield found["url"], found["token"]
        finally:
            server.terminate()


def program(answer: Answer, log: Path) -> list[object]:
    return [sys.executable, "-I", "-S", agent.__file__, answer, log]


def work(directory: Path, agents: int, concurrency: int, answer: Answer) -> Seen:
    def one(number: int) -> list[tuple[int, int]]:
        log = directory.with_name(f"agent-{number}.log")
        log.write_bytes(b"")
        offer = ["--agent", f"agent-{number}", "--capability", "work", "--subscribe", "news"]
        run(directory, "work", *offer, "--concurrency", concurrency, "--drain", "--", *program(answer, log))
        return [(int(n), int(size)) for n, size in map(bytes.split, log.read_bytes().splitlines())]

    with ThreadPoolExecutor(agents) as threads:
        return list(threads.map(one, range(agents)))
