"""The program that `tapebus work` and `tapebus replay` run: `agent.py complete|fail|append LOG`.

It does not import tapebus, whose start would outlast many a row.
"""

import json
import sys
from typing import Any


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def weigh(payload: dict[str, Any]) -> int:
    """Its bytes as JSON. Made-up text has no escapes, which spares a handler the encoding."""
    body = payload["body"]
    return len(encode(payload)) if not isinstance(body, str) else len(f'{{"n":{payload["n"]},"body":""}}') + len(body)


def main(answer: str, log: str) -> None:
    # Unbuffered, since the program may be killed as soon as its last answer is in.
    with open(log, "wb", buffering=0) as seen:
        for frame in map(json.loads, sys.stdin.buffer):
            if frame["op"] != "deliver":
                continue
            payload = frame["message"]["payload"]
            reply: dict[str, Any] = {"op": "complete", "result": weigh(payload)}
            seen.write(b"%d %d\n" % (payload["n"], reply["result"]))
            if answer == "fail":
                reply = {"op": "fail", "error": "as asked", "retry": False}
            elif answer == "append":
                reply["context"] = {"append": {"turns": [payload]}}
            sys.stdout.buffer.write(encode({"lease": frame["lease"], **reply}) + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
