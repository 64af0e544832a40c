"""Repeats the airline transcripts, finding its place from the context alone.

Given a case's id, it changes one argument of that case's first tool call.
"""

import json
import sys

from protocol import call, deliveries, send

with open(sys.argv[1], encoding="utf-8") as file:
    transcripts = [run["traj"] for run in json.load(file)]

for delivery in deliveries():
    lease, message = delivery["lease"], delivery["message"]
    context = call("context", lease=lease)["result"]
    turns = transcripts[int(context["conversation_id"].split("-")[1]) - 1]
    earlier = context["state"]["messages"]
    assert context["state"]["system"] == turns[0]["content"]
    assert turns[1 : len(earlier) + 2] == [*earlier, message["payload"]]

    must_change, content, answer = message["id"] in sys.argv[2:], None, None
    for turn in turns[len(earlier) + 2 :]:
        if turn["role"] == "user":
            break
        if turn["role"] == "tool":
            assert "error" in answer or answer["result"] == turn["content"]
            continue
        content = turn["content"]
        for tool_call in turn.get("tool_calls") or []:
            arguments = json.loads(tool_call["function"]["arguments"])
            if must_change:
                arguments[next(iter(arguments))], must_change = "someone_else", False
            target = {"type": "capability", "name": tool_call["function"]["name"]}
            answer = call("request", lease=lease, message={"type": "tool_call", "target": target, "payload": arguments})
    send("complete", lease=lease, result={"role": "assistant", "content": content})
