import asyncio
import io
import os
import threading
from dataclasses import dataclass
from datetime import date
from types import SimpleNamespace
from urllib.error import HTTPError, URLError

import pydantic
import pytest

import tapebus
from conftest import wait_until
from tapebus import Agent, Completion, Target


@dataclass
class Order:
    number: int
    placed: date


def agent_of(handler, **options):
    agent = Agent("worker", "work", **options)
    agent.handler(handler)
    return agent


def test_handlers_are_chosen_by_type_and_payloads_are_typed(bus):
    agent = agent_of(lambda task: f"other {task.payload}")

    @agent.on("order")
    async def order(task, order: Order | None = None):
        return Order(order.number + 1, order.placed)

    with tapebus.running(bus, agent):
        assert bus.request("work", 2**70) == f"other {2**70}"
        assert bus.request("work", Order(1, date(2030, 1, 2)), type="order") == {"number": 2, "placed": "2030-01-02"}
        with pytest.raises(tapebus.Failed, match=r"payload\.placed: Field required"):
            bus.request("work", {"number": 1}, type="order", id="unfit")
    assert len(bus.dead_letter("unfit")["attempts"]) == 1


class RateLimitError(Exception):
    status_code = 429
    response = SimpleNamespace(headers={"Retry-After": "0"})


def foreign(name, base=Exception, **members):
    """Stands in for another library's exception class."""
    module, _, name = name.rpartition(".")
    return type(name, (base,), {"__module__": module, **members})


def caused(error, cause):
    error.__cause__ = cause
    return error


RequestsError = foreign("requests.exceptions.ConnectionError", OSError)
APITimeoutError = foreign("openai.APITimeoutError", foreign("openai.APIConnectionError"))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("raised", "outcome"),
    [
        (KeyError("x"), "failed"),
        (SystemExit(1), "failed"),
        (StopIteration(), "failed"),
        (asyncio.CancelledError(), "failed"),
        (RateLimitError(), "unavailable"),
        (tapebus.Unavailable("down"), "unavailable"),
        (HTTPError("", 429, "", {"Retry-After": "0"}, io.BytesIO()), "unavailable"),
        (HTTPError("", 404, "", {}, io.BytesIO()), "failed"),
        (URLError(ConnectionRefusedError()), "unavailable"),
        (foreign("aiohttp.ClientResponseError", status=503, headers=None)(), "unavailable"),
        (foreign("requests.exceptions.ProxyError", RequestsError)(), "unavailable"),
        (RequestsError(foreign("urllib3.exceptions.ProtocolError")()), "failed"),
        (BrokenPipeError(), "failed"),
        (caused(APITimeoutError(), foreign("httpx.ConnectTimeout")()), "unavailable"),
        (caused(APITimeoutError(), foreign("httpx.ReadTimeout")()), "failed"),
        (caused(RuntimeError(), RateLimitError()), "unavailable"),
        (caused(tapebus.Failure(), RateLimitError()), "failed"),
    ],
)
def test_an_exception_fails_one_attempt_and_never_the_agent(bus, raised, outcome, is_async):
    left = [raised]

    def plain(task):
        if left:
            raise left.pop()
        return "fine"

    async def coroutine(task):
        return plain(task)

    with tapebus.running(bus, agent_of(coroutine if is_async else plain)):
        assert bus.request("work", id="m", timeout=30) == "fine"
    assert [attempt["outcome"] for attempt in bus.show("m")["attempts"]] == [outcome, "done"]


@pytest.mark.parametrize("result", [object(), float("nan"), "\ud800"])
def test_a_result_that_is_no_json_is_dead_at_once_with_the_cause(bus, result):
    with tapebus.running(bus, agent_of(lambda task: result)), pytest.raises(tapebus.Failed, match="cannot be stored"):
        bus.request("work")


def test_calls_raise_pythons_own_exceptions(bus):
    bus.publish("work", 1, id="m")
    for kind, words, call in [
        (ValueError, "nearest known one is `priority`", lambda: bus.publish("work", priorty=1)),
        (ValueError, "max_payload_bytes", lambda: bus.publish("work", "x" * (9 << 20))),
        (TypeError, "object", lambda: bus.publish("work", object())),
        (LookupError, "not found", lambda: bus.show("other")),
        (TimeoutError, "still on the bus", lambda: bus.outcome("m", timeout=0.001)),
        (
            tapebus.Conflict,
            "message 1",
            lambda: bus.publish_all([tapebus.message("work"), tapebus.message("work", id="m")]),
        ),
    ]:
        with pytest.raises(kind, match=words):
            call()
    bus.close()
    with pytest.raises(tapebus.Closed):
        bus.status()


def test_a_step_keeps_its_key_when_it_is_tried_again_and_is_not_repeated_once_it_succeeds(bus):
    keys = []

    async def handler(task):
        async def charge():
            keys.append(task.key)
            if len(keys) == 1:
                raise TimeoutError
            return Order(await task.step("inner", None, lambda: len(keys)), date(2030, 1, 2))

        try:
            order = await task.step("charge", 5, charge, returns=Order)
        except TimeoutError:
            order = await task.step("charge", 5, charge, returns=Order)
        second = await task.step("inner", None, lambda: "its own")
        assert task.attempt == 2
        return [order.placed.year, order.number, second]

    with tapebus.running(bus, agent_of(handler)):
        assert bus.request("work", id="m") == [2030, 2, "its own"]
    assert len(keys) == 2 and keys[0] == keys[1] != "m"


def test_a_wait_times_out_and_one_approval_never_stands_for_two(bus):
    def handler(task):
        with pytest.raises(TimeoutError):
            task.wait_for("late", timeout=0.001)
        task.wait_for("approval")
        with pytest.raises(ValueError, match="its own name"):
            task.wait_for("approval")
        return task.attempt

    bus.publish("work", id="m")
    bus.signal("m", "approval")
    with tapebus.running(bus, agent_of(handler)):
        assert bus.outcome("m") == 1


def test_cancelling_reaches_async_and_plain_handlers(bus):
    agent, started, stopped = Agent("worker", "work"), threading.Semaphore(0), threading.Semaphore(0)

    @agent.on("async")
    async def coroutine(task):
        started.release()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.release()

    @agent.on("plain")
    def plain(task):
        started.release()
        wait_until(lambda: task.cancelled)
        stopped.release()

    with tapebus.running(bus, agent):
        for type in ["async", "plain"]:
            bus.publish("work", type=type, id=type)
            assert started.acquire(timeout=30) and bus.cancel(type) == 1 and stopped.acquire(timeout=30)


def test_a_handler_has_contexts_artifacts_scopes_replies_and_state():
    lead, peer, heard = Agent("lead", "lead"), Agent("peer", "double"), asyncio.Queue()

    @lead.handler
    async def handle(task):
        inner = await task.open_scope("inner", "peer")
        await task.broadcast("starting")
        await task.reply("halfway")
        await task.report_state({"phase": "doubling"})
        doubled = await task.request("double", 2, type="tool_call", scope_id=inner) + await task.call_tool(
            "double", n=4
        )
        notes = await task.bus.read_artifact(task.message["attachments"][0])
        follow_up = tapebus.message(Target.agent("peer"), "finished")
        return Completion([doubled, notes.decode(), await task.context()], send=[follow_up], append={"turns": [2]})

    peer.on("tool_call")(lambda task: 2 * (task.payload if isinstance(task.payload, int) else task.payload["n"]))

    @peer.handler
    async def listen(task):
        heard.put_nowait((task.message["type"], task.payload))

    async def main():
        async with tapebus.Bus() as bus, tapebus.running(bus, lead, peer):
            await bus.open_scope("job", ["lead", "peer"])
            await bus.write_context("chat", 0, state={"turns": [1]})
            notes = await bus.put_artifact("notes", b"tides")
            result = await bus.request("lead", source="peer", scope_id="job", conversation="chat", attachments=[notes])
            assert result == [12, "tides", {"turns": [1]}]
            assert {await heard.get() for _ in range(3)} == {
                ("event_notify", "starting"),
                ("task_response", "halfway"),
                ("task_request", "finished"),
            }
            assert (await bus.context("chat"))["state"] == {"turns": [1, 2]}
            assert (await bus.status())["agents"][0]["state"] == {"phase": "doubling"}
            assert {scope["parent_id"] for scope in await bus.call("scopes")} == {None, "job"}

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_use_its_parents_handle_but_can_open_its_own(bus):
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(tapebus.Closed):
                bus.status()
            tapebus.BlockingBus().publish("work", "from the fork", id="m")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert bus.show("m")["message"]["payload"] == "from the fork"


def test_a_step_that_is_cancelled_as_it_begins_is_the_same_step_when_it_is_tried_again(bus):
    runs = []

    async def handler(task):
        first = asyncio.ensure_future(task.step("charge", None, asyncio.Event().wait))
        await asyncio.sleep(0)
        first.cancel()
        await task.extend()
        await task.step("charge", None, lambda: runs.append(task.key))
        assert task.attempt == 2

    with tapebus.running(bus, agent_of(handler)):
        bus.request("work")
    assert len(runs) == 1


def test_a_set_is_sorted_wherever_it_stands_in_a_steps_input(bus):
    @dataclass
    class Plain:
        names: set[str]

    class Model(pydantic.BaseModel):
        names: set[str]

    names, agent = list("abcdefghij"), tapebus.Agent("w", "work")
    agent.handler(lambda task: task.step("look", [set(names), Plain(set(names)), Model(names=set(names))], lambda: 1))
    with tapebus.running(bus, agent):
        bus.request("work", id="job")
    step = bus.trace("job")["hops"][1]["report"]["message"]
    assert step["payload"] == [names, {"names": names}, {"names": names}]


def test_an_admin_agent_hears_of_dead_letters_which_a_filter_redrives(bus):
    heard = []

    def refuse(task):
        raise tapebus.Permanent("no")

    watcher = Agent("watcher", subscriptions="$bus.dead", admin=True)
    watcher.handler(lambda task: heard.append(task.payload))
    with tapebus.running(bus, watcher, agent_of(refuse)):
        wait_until(lambda: len(bus.agents()) == 2)
        for user in "ab":
            bus.publish("work", id=user, tags={"user": user})
        wait_until(lambda: len(heard) == 2)
    assert bus.redrive_all(tags={"user": "a"}) == ["a"]
    assert [bus.show(id)["state"] for id in "ab"] == ["queued", "dead"]


def test_a_human_speaks_in_a_scope_and_a_tag_is_erased(bus):
    bus.open_scope("room")
    said = bus.show(bus.say("room", "be brief")["id"])["message"]
    assert (said["source"], said["payload"]) == ("human", {"text": "be brief"})
    bus.publish("work", id="m", tags={"user": "42"}, conversation="chat")
    with pytest.raises(TypeError):
        bus.erase()
    assert bus.erase(tag=("user", "42")) == {"erased": 1, "kept_conversations": ["chat"]}
    with pytest.raises(tapebus.NotFound):
        bus.show("m")
