"""The manual's programs, and one example run unchanged: embedded, against a server, and under `work` and `replay`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tapebus
from conftest import ROOT, command, wait_until
from model_server import Say

PROGRAMS = {
    "python": [sys.executable, ROOT / "examples/research.py"],
    "rust": [ROOT / "target/debug/examples/research"],
}


def respond(_, request):
    system, *turns = [turn["content"] for turn in request["messages"]]
    if "split a topic" in system:
        return Say('{"questions": ["Rance", "Sihwa"]}')
    if "from the notes" in system:
        return Say(turns[-1]) if len(turns) > 1 else Say(calls=[("look_up", json.dumps({"word": turns[0]}))])
    return Say(" and ".join(sorted(set(re.findall(r"\d+ MW", str(turns))))))


@pytest.fixture(params=PROGRAMS)
def program(request, server, monkeypatch):
    monkeypatch.setenv("TAPEBUS_MODEL", "openai/test")
    server.respond = respond
    return PROGRAMS[request.param]


def report(program):
    return subprocess.run([*program, "tidal power"], stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout


def test_embedded_and_then_replayed_with_no_model(program, server):
    assert report(program) == "240 MW and 254 MW\n"
    asked = len(server.requests)
    command("record", "-o", "run.jsonl")
    agents = set(re.findall(r'"handled_by":"(.*?)"', Path("run.jsonl").read_text()))
    assert agents > {"planner", "writer"}
    for agent in agents:
        (verdict,) = command("replay", "run.jsonl", "--agent", agent, "--env", "PYTHONPATH", "--", *program)
        assert verdict["passed"] == verdict["cases"] >= 1
    assert len(server.requests) == asked == 6


def test_against_a_server(program, start, monkeypatch):
    start("-m", "tapebus", "serve", "--listen", "127.0.0.1:0")
    wait_until(Path(".tapebus/server.json").exists)
    served = json.loads(Path(".tapebus/server.json").read_text())
    monkeypatch.setenv("TAPEBUS_BUS", served["url"])
    monkeypatch.setenv("TAPEBUS_TOKEN", served["token"])
    assert report(program) == "240 MW and 254 MW\n"


def test_under_work(program, start):
    with tapebus.BlockingBus() as bus:
        workers = [
            start("-m", "tapebus", "work", "--agent", agent, "--", *program)
            for agent in ["planner", "searcher-2", "writer"]
        ]
        assert bus.request("research", "tidal power", timeout=60) == "240 MW and 254 MW"
        for worker in workers:
            worker.terminate()
            assert worker.wait(30) == 0


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def output(start, example):
    process = start("-c", example, stdout=subprocess.PIPE)
    printed, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    return printed


def test_the_readmes_example(start):
    example = blocks("README.md")[0]
    assert example == (ROOT / "examples/approval.py").read_text()
    assert output(start, example) == "refunded 40 for order 1207\n"


def test_the_protocols_example_is_the_one_that_the_servers_tests_run():
    assert blocks("docs/protocol.md") == [(ROOT / "examples/shout.py").read_text()]


def test_the_python_pages_examples(start):
    assert [output(start, example) for example in blocks("docs/python.md")] == ["80\n", "queued\n"]


def test_the_agents_pages_examples_that_need_no_model(start):
    biller, clerk = (example for example in blocks("docs/agents.md") if "model=" not in example)
    assert re.fullmatch(r"charging 4000\nreceipt-\S+\n", output(start, biller))

    with tapebus.BlockingBus() as bus:
        start("-c", clerk)
        bus.publish("refund", 1207, id="r1")
        wait_until(lambda: bus.show("r1")["state"] == "parked")
        command("signal", "r1", "approval", "true")
        assert bus.outcome("r1", timeout=60) == "refunded order 1207"


def test_the_command_can_start_itself():
    assert command("drill", "--kills", "1", "--crashes", "25")


def test_under_work_a_program_may_print_half_a_line_and_close_a_bus_before_it_serves(bus, start):
    program = """
import tapebus
print("loading", end="", flush=True)
tapebus.BlockingBus("elsewhere").close()
agent = tapebus.Agent("a", "work")
agent.handler(lambda task: print("{}") or task.attempt)
tapebus.run(agent)
"""
    start("-m", "tapebus", "work", "--agent", "a", "--", sys.executable, "-c", program)
    assert bus.request("work", timeout=60) == 1
    assert not Path("elsewhere").exists()


def test_the_command_starts_without_the_api_and_all_of_that_is_there_on_demand():
    program = """
import sys, tapebus.__main__
assert "asyncio" not in sys.modules
assert "BlockingBus" in dir(tapebus) and not hasattr(tapebus, "Buss")
from tapebus import *
print(Agent.__name__, len(tapebus.__all__) > 20)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Agent True\n"
