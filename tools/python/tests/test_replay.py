import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tapebus
from conftest import ROOT, command
from model_server import Say
from tapebus import testing


def test_the_tutorials_commands_print_what_it_says(tmp_path):
    # `replay` hands on no PYTHONPATH, and the package is not installed.
    Path("bin").mkdir()
    for name, arguments in [("python3", ""), ("tapebus", "-m tapebus")]:
        Path("bin", name).write_text(
            f'#!/bin/sh\nPYTHONPATH="{os.environ["PYTHONPATH"]}" exec "{sys.executable}" -B {arguments} "$@"'
        )
        Path("bin", name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    blocks = re.findall(
        r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", (ROOT / "docs/regression-tests.md").read_text(), re.DOTALL
    )
    assert len(blocks) == 6
    for commands, shown in blocks:
        ran = subprocess.run(
            ["sh", "-ec", commands],
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        assert ran.returncode == 0 and set(shown.splitlines()) <= set(ran.stdout.splitlines()), ran.stdout


def clerk(system, refunds):
    agent = tapebus.Agent("clerk", "ask", model="openai/test", system=system)
    agent.tool(name="refund")(lambda order: refunds.append(order) or "done")
    return agent


def test_a_new_prompt_meets_a_live_model_while_its_tools_stay_on_tape(server, bus):
    refunds, calls = [], [("refund", '{"order": 7}')]
    server.script(Say(calls=calls), Say("Refunded."), Say("Right away.", calls), Say("Refunded."))
    with tapebus.running(bus, clerk("Be brief.", refunds)):
        bus.request("ask", "Refund order 7.")
    command("record", "-o", "c.jsonl")

    offline = testing.replay("c.jsonl", clerk("Be kind.", refunds))
    assert offline["results"][0]["differences"][0]["path"] == "$.sent[0].payload.messages[0].content"
    live = testing.replay("c.jsonl", clerk("Be kind.", refunds), live="model")
    assert (live["passed"], refunds, len(server.requests)) == (1, [7], 4)
    assert [live["cost"][name] for name in ["live_calls", "taped_calls", "recorded_tokens", "replayed_tokens"]] == [
        2,
        1,
        36,
        36,
    ]
    assert "Be kind." in json.dumps(server.requests[-1])


def test_a_signal_is_answered_from_the_tape_and_mistakes_are_named(bus):
    agent = tapebus.Agent("a", "ask")
    agent.handler(lambda task: task.wait_for("approval"))
    with tapebus.running(bus, agent):
        bus.publish("ask", id="m")
        bus.signal("m", "approval", 7)
        bus.outcome("m")
    command("record", "-o", "c.jsonl")
    assert testing.replay("c.jsonl", agent)["passed"] == 1
    with pytest.raises(ValueError, match="nearest known one is `ignore`"):
        testing.replay("c.jsonl", agent, ignored="$.result")
