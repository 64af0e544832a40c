"""Real processes, killed or interrupted."""

import json
import os
import signal
import subprocess
import threading
from collections import Counter
from pathlib import Path

import pytest

import tapebus
from conftest import command, wait_until
from model_server import Raw, Say

SHOP = Path(__file__).parent / "programs/shop.py"


def publish(*messages):
    with tapebus.BlockingBus() as bus:
        bus.publish_all(messages)


def kill_at(server, start, is_fatal, respond):
    """Runs the shop until a fatal request is under way, and then again until it has nothing left to do."""
    reached, killed = threading.Event(), threading.Event()

    def respond_unless_fatal(path, request):
        if not killed.is_set() and is_fatal(path, request):
            reached.set()
            killed.wait()
        return respond(path, request)

    server.respond = respond_unless_fatal
    shop = start(SHOP)
    assert reached.wait(60)
    yield shop
    shop.kill()
    shop.wait()
    killed.set()
    assert start(SHOP, "--drain").wait(60) == 0


def refunds(server):
    return [request for path, request in server.requests if path == "/v1/refund"]


def test_an_agent_killed_after_three_of_five_calls_repeats_none_of_the_three(server, start):
    def respond(path, request):
        if path == "/v1/refund":
            return Raw(200, str(request["order"]))
        order = 1 + sum(turn["role"] == "tool" for turn in request["messages"])
        return (
            Say("both refunded")
            if order == 3
            else Say(calls=[("refund", json.dumps({"order": order, "reason": "late"}))])
        )

    publish(tapebus.message("shop", "refund my two orders", id="m"))
    list(kill_at(server, start, lambda *_: len(server.requests) == 4, respond))

    assert command("show", "m")[0]["result"] == "both refunded"
    # The fourth was cut off, so it ran again: with the same idempotency key, or it would be counted apart.
    assert list(Counter(json.dumps(request) for request in server.requests).values()) == [1, 1, 1, 2, 1]


def test_concurrent_calls_that_come_in_another_order_are_not_repeated_either(server, start):
    def respond(path, request):
        return Raw(200, str(request["order"])) if path == "/v1/refund" else Say(request["messages"][0]["content"])

    publish(tapebus.message("shop", type="in_parallel", id="m"))
    for _ in kill_at(server, start, lambda _, request: request.get("order") == 1, respond):
        wait_until(lambda: command("status")[0]["messages"]["done"] == 3)

    assert command("show", "m")[0]["result"] == "sum up [(1, 1), (2, 2)]"
    assert sorted(refund["order"] for refund in refunds(server)) == [1, 1, 2]
    asked = [request["messages"][0]["content"] for _, request in server.requests if "messages" in request]
    assert sorted(asked) == ["sum up [(1, 1), (2, 2)]", "why 1", "why 2"]


def test_a_retry_that_rewords_a_refund_does_not_refund_twice(server, start):
    publish(tapebus.message("shop", type="reworded", id="m"))
    list(kill_at(server, start, lambda path, _: path == "/v1/notify", lambda *_: Raw(200)))

    assert [refund["reason"] for refund in refunds(server)] == ["broken, says attempt 1"]
    assert [letter["error"]["code"] for letter in command("dead", "list")] == ["diverged"]


def test_a_hundred_parked_tasks_block_no_other_and_resume_after_a_restart(server, start):
    server.respond = lambda path, request: Raw(200, str(request["order"])) if path == "/v1/quote" else Say("served")
    publish(*(tapebus.message("shop", n, type="approve", id=f"m{n}") for n in range(100)))
    shop = start(SHOP)
    wait_until(lambda: len(server.requests) == 100)
    with tapebus.BlockingBus() as bus:
        assert bus.request("shop", "hello") == "served"
        wait_until(lambda: bus.status()["messages"]["parked"] == 100)
    shop.kill()
    shop.wait()

    assert command("show", "m0")[0]["waiting_for"] == ["approval"]
    command("signal", "m0", "approval", '"by the command"')
    start(SHOP)
    start_of_shop = Path(".tapebus/server.json").stat().st_mtime_ns
    wait_until(lambda: Path(".tapebus/server.json").stat().st_mtime_ns != start_of_shop)
    with tapebus.BlockingBus() as bus:
        for n in range(1, 100):
            bus.signal(f"m{n}", "approval", True)
        assert [bus.outcome(f"m{n}") for n in range(100)] == [
            [0, "by the command"],
            *([n, True] for n in range(1, 100)),
        ]
    assert len(server.requests) == 101


@pytest.mark.parametrize("type", ["block", "block_a_thread"])
def test_ctrl_c_ends_a_blocked_handler_cleanly_and_costs_no_attempt(server, start, type):
    publish(tapebus.message("shop", 600, type=type, id="m"))
    shop = start(SHOP, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert shop.stdout.readline() == "blocking\n"
    shop.send_signal(signal.SIGINT)

    assert (shop.communicate(timeout=30), shop.returncode) == (("", ""), 0)
    assert [attempt["outcome"] for attempt in command("show", "m")[0]["attempts"]] == ["released"]


def test_sigterm_lets_the_handler_finish(server, start):
    publish(tapebus.message("shop", 0.3, type="block_a_thread", id="m"))
    shop = start(SHOP, stdout=subprocess.PIPE)
    shop.stdout.readline()
    shop.terminate()
    assert (shop.wait(30), command("show", "m")[0]["result"]) == (0, 1)


def test_a_handler_that_blocks_python_stops_no_heartbeat(server, start):
    Path(".tapebus/tapebus.toml").write_text('heartbeat_interval = "200ms"')
    with tapebus.BlockingBus() as bus:
        start(SHOP)
        assert bus.request("shop", 2, type="block", id="m") == 1
        assert len(bus.show("m")["attempts"]) == 1


def test_programs_that_start_together_share_the_directory_and_one_takes_it_over(server, start):
    server.respond = lambda *_: Say("served")
    program = "import sys, tapebus; agent = tapebus.Agent(sys.argv[1], model='openai/test'); tapebus.run(agent)"
    programs = {start("-c", program, name).pid: name for name in "abc"}
    wait_until(Path(".tapebus/server.json").exists)
    holder = json.loads(Path(".tapebus/server.json").read_text())["pid"]
    os.kill(holder, signal.SIGKILL)
    wait_until(lambda: json.loads(Path(".tapebus/server.json").read_text())["pid"] != holder)
    del programs[holder]
    with tapebus.BlockingBus() as bus:
        assert [bus.request(tapebus.Target.agent(name), "hi", timeout=60) for name in programs.values()] == [
            "served"
        ] * 2
