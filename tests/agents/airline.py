"""Repeats the airline transcripts, finding its place from the context alone.

With `reword`, it says all its text in other words. `CASE=CHANGE` has it drop or add that case's last call that changes a
booking, or give it a wrong argument.
"""

import json
import sys

from protocol import call, deliveries, send

CHANGES_A_BOOKING = ("book_", "cancel_", "update_", "send_certificate")
FREE_TEXT = ("thought", "summary")

with open(sys.argv[1], encoding="utf-8") as file:
    transcripts = [run["traj"] for run in json.load(file)]
changes = dict(option.split("=") for option in sys.argv[2:] if "=" in option)


def worded(text):
    return "In other words: " + " ".join(reversed(text.split())) if text and "reword" in sys.argv else text


def changed(calls, change):
    at = max(at for at, (name, *_) in enumerate(calls) if name.startswith(CHANGES_A_BOOKING))
    name, arguments, answer = calls[at]
    wrong = (name, {**arguments, next(iter(arguments)): "someone_else"}, None)
    return (
        calls[:at] + {"drop": [], "add": [(name, arguments, answer), wrong], "wrong": [wrong]}[change] + calls[at + 1 :]
    )


for delivery in deliveries():
    lease, message = delivery["lease"], delivery["message"]
    context = call("context", lease=lease)["result"]
    turns = transcripts[int(context["conversation_id"].split("-")[1]) - 1]
    earlier = context["state"]["messages"]
    assert context["state"]["system"] == turns[0]["content"]
    assert turns[1 : len(earlier) + 2] == [*earlier, message["payload"]]

    content, calls = None, []
    for turn in turns[len(earlier) + 2 :]:
        if turn["role"] == "user":
            break
        if turn["role"] == "tool":
            calls[-1][2] = turn["content"]
            continue
        content = turn["content"]
        for function in (tool_call["function"] for tool_call in turn.get("tool_calls") or []):
            calls.append([function["name"], json.loads(function["arguments"]), None])

    for name, arguments, recorded in changed(calls, changes[message["id"]]) if message["id"] in changes else calls:
        payload = {key: worded(value) if key in FREE_TEXT else value for key, value in arguments.items()}
        target = {"type": "capability", "name": name}
        answer = call("request", lease=lease, message={"type": "tool_call", "target": target, "payload": payload})
        assert "error" in answer or message["id"] in changes or answer["result"] == recorded
    send("complete", lease=lease, result={"role": "assistant", "content": worded(content)})
