"""What the payloads hold, and how many of each kind make a usual run."""

import functools
import json
import os
import random
from pathlib import Path

COUNTS = {"100B": 400, "64KiB": 48, "4MiB": 8, "real": 48}
SIZES = {"100B": 100, "64KiB": 64 << 10, "4MiB": 4 << 20}


def bodies_of(payload: str, count: int) -> list[object]:
    """Ten times `count` bodies, or none if there is no corpus to take them from."""
    if payload in SIZES:
        size, text = SIZES[payload] - len('{"n":1000,"body":""}'), _words()
        # Each starts elsewhere, since equal pieces of artifacts are stored once.
        return [text[start : start + size] for start in range(10 * count)]
    corpora = os.environ.get("TAPEBUS_CORPORA")
    # The same ones ten times, or the ratio would compare two mixes.
    return _conversations(Path(corpora))[:count] * 10 if corpora else []


@functools.cache
def _words() -> str:
    return random.Random(0).randbytes(5 << 20).translate(b"abcdefghijklmnopqrstuvwxyz      " * 8).decode()


@functools.cache
def _conversations(corpora: Path) -> list[object]:
    """By turns a whole chat with its tool calls, and one round of a negotiation."""
    chats = [run["traj"] for run in json.loads((corpora / "tau-bench-airline/gpt-4o-airline.json").read_bytes())]
    histories = sorted(corpora.glob("llm-deliberation/*/*.json"))
    rounds = [entry for path in histories for entry in json.loads(path.read_bytes())["rounds"]]
    if not rounds:
        raise FileNotFoundError(f"{corpora} has no llm-deliberation")
    return [body for pair in zip(chats, rounds, strict=False) for body in pair]
