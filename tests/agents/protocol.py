"""The session protocol, for test agents that handle one message at a time."""

import collections
import json
import sys

backlog = collections.deque()


def send(op, **fields):
    print(json.dumps({"op": op, **fields}), flush=True)


def deliveries():
    while True:
        while backlog:
            yield backlog.popleft()
        line = sys.stdin.readline()
        if not line:
            return
        frame = json.loads(line)
        if frame["op"] == "deliver":
            yield frame


def call(op, **fields):
    send(op, ref=1, **fields)
    for line in iter(sys.stdin.readline, ""):
        frame = json.loads(line)
        if frame["op"] == "reply":
            return frame
        if frame["op"] == "deliver":
            backlog.append(frame)
    sys.exit(0)
