"""Both protocols, against a server that misbehaves in the ways that real ones do."""

import socket
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime
from pathlib import Path

import pytest
from pydantic import BaseModel

import tapebus
from conftest import wait_until
from model_server import Raw, Say


class Verdict(BaseModel):
    score: int


@pytest.fixture(params=["openai", "anthropic"])
def provider(request, server):
    return request.param


@pytest.fixture
def refunded(provider, bus):
    """Runs an agent whose payload is the options of one chat, and gives the refunds that it makes."""
    agent, refunded = tapebus.Agent("a", "ask", model=f"{provider}/test", system="Be brief."), []

    @agent.tool
    def refund(order: int, note: str = ""):
        """Refunds an order."""
        refunded.append((order, note))
        return "done"

    @agent.handler
    async def ask(task):
        return await task.chat("hello", **(task.payload or {}))

    @agent.on("typed")
    async def typed(task):
        return (await task.chat("hello", output=Verdict)).value.score

    with tapebus.running(bus, agent):
        yield refunded


def outcomes(bus, id="m"):
    return [attempt["outcome"] for attempt in bus.show(id)["attempts"]]


@pytest.mark.parametrize("stream", [True, False])
def test_tools_run_once_their_arguments_are_whole_and_usage_is_recorded(server, bus, refunded, stream):
    calls = [("refund", '{"order": 1207, "note": "é \\"ü\\""}'), ("refund", '{"order": 8}')]
    server.script(Say("One moment.", calls), Say("Both are refunded."))
    answer = bus.request("ask", {"stream": stream}, id="m")

    assert sorted(refunded) == [(8, ""), (1207, 'é "ü"')]
    assert (answer["text"], answer["usage"]) == ("Both are refunded.", {"input_tokens": 22, "output_tokens": 14})
    assert [turn["role"] for turn in answer["turns"]] == ["assistant", "tool", "tool", "assistant"]
    recorded = [report["result"]["usage"] for report in bus.messages() if report["message"]["type"] == "model_call"]
    assert recorded == [{"input_tokens": 11, "output_tokens": 7}] * 2
    assert "".join(bus.watch("m")) == ("One moment.Both are refunded." if stream else "")
    second = server.requests[1][1]
    assert bool(second.get("stream")) == stream
    assert all(word in str(second) for word in ["Be brief.", "Refunds an order.", "'integer'", "call1", "done"])


@pytest.mark.parametrize("cut_after", range(0, 8, 2))
def test_a_stream_cut_short_runs_no_tool_and_costs_an_attempt(server, bus, refunded, cut_after):
    server.script(Say(calls=[("refund", '{"order": 1207}')], cut_after=cut_after), Say("Never mind."))
    assert bus.request("ask", id="m")["text"] == "Never mind."
    assert (refunded, outcomes(bus)) == ([], ["failed", "done"])
    assert "cut short" in bus.show("m")["attempts"][0]["error"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("form", ["seconds", "date", "milliseconds"])
def test_a_429_costs_no_attempt_and_its_retry_after_is_honoured(server, bus, refunded, stream, form):
    then = datetime.now(timezone.utc) + timedelta(seconds=600)
    headers = {
        "seconds": {"Retry-After": "600"},
        "date": {"Retry-After": format_datetime(then, usegmt=True)},
        "milliseconds": {"Retry-After": "1", "retry-after-ms": "600000"},
    }
    server.script(Raw(429, '{"error": {"type": "rate_limit_error"}}', headers[form]))
    bus.publish("ask", {"stream": stream}, id="m", max_retries=0)
    wait_until(lambda: bus.show("m")["state"] in ("retrying", "dead"))

    assert outcomes(bus) == ["unavailable"]
    retry_at = datetime.fromisoformat(bus.show("m")["retry_at"][:19] + "+00:00")
    assert abs(retry_at - then) < timedelta(seconds=30)


def test_overload_is_an_outage_before_a_stream_and_within_one(server, bus, refunded):
    server.script(
        Raw(529), Say("Well", cut_after=2, error={"type": "overloaded_error"}), Raw(503, "<html>"), Say("Hi.")
    )
    assert bus.request("ask", id="m", max_retries=0)["text"] == "Hi."
    assert outcomes(bus) == ["unavailable"] * 3 + ["done"]


@pytest.mark.parametrize("stream", [True, False])
def test_no_connection_is_an_outage(provider, bus, refunded, monkeypatch, stream):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        monkeypatch.setenv(f"{provider.upper()}_BASE_URL", f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        bus.publish("ask", {"stream": stream}, id="m", max_retries=0)
        wait_until(lambda: any(outcomes(bus)))
        assert outcomes(bus)[0] == "unavailable"
        assert "no answer from http://127.0.0.1" in bus.show("m")["attempts"][0]["error"]


@pytest.mark.parametrize(
    ("answer", "fields", "words"),
    [
        (Say(calls=[("refund", '{"order": 12,,')]), {}, "no JSON object"),
        (Say(calls=[("refund", '{"order": 12}')], truncated=True), {}, "limit on tokens"),
        (Say("It goes on and", truncated=True), {}, "limit on tokens"),
        (Say('{"score": "high"}'), {"type": "typed"}, "output.score"),
        (Raw(200, "<html>"), {"payload": {"stream": False}}, "invalid output"),
        (Raw(200, "{}"), {"payload": {"stream": False}}, "invalid output"),
        (Raw(400, '{"error": "the prompt is too long"}'), {}, "too long"),
    ],
)
def test_invalid_output_is_not_retried_but_a_redrive_asks_again(server, bus, refunded, answer, fields, words):
    server.script(answer, Say('{"score": 3}'))
    with pytest.raises(tapebus.Failed, match=words):
        bus.request("ask", id="m", **fields)
    assert (refunded, outcomes(bus)) == ([], ["failed"])
    bus.redrive("m")
    assert "3" in str(bus.outcome("m"))


def test_the_model_is_told_of_arguments_that_do_not_fit_and_of_tools_that_are_not_there(server, bus, refunded):
    server.script(Say(calls=[("refund", '{"order": "mine"}'), ("wipe", "{}")]), Say("Sorry."))
    told = [turn["content"] for turn in bus.request("ask")["turns"] if turn["role"] == "tool"]
    assert refunded == []
    assert "arguments.order: Input should be a valid integer" in told[0]
    assert "no tool" in told[1]


def test_a_model_that_never_stops_calling_tools_is_stopped(server, bus, refunded):
    server.respond = lambda *_: Say(calls=[("refund", '{"order": 1}')])
    with pytest.raises(tapebus.Failed, match="after 3 rounds"):
        bus.request("ask", {"max_rounds": 3})


def test_the_key_goes_to_the_server_and_never_to_the_log(provider, server, bus, refunded, monkeypatch):
    key = "correct-horse-battery-staple"
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", key)
    server.script(Raw(401, f'{{"error": "{key} is not valid"}}'))
    with pytest.raises(tapebus.Failed, match="401.*<the key> is not valid"):
        bus.request("ask")
    assert key in str(server.headers[0])
    stored = b"".join(path.read_bytes() for path in Path(".tapebus").rglob("*") if path.is_file())
    assert b"is not valid" in stored and key.encode() not in stored


def test_one_line_of_the_registry_changes_the_provider_and_no_key_follows_it_elsewhere(server, bus, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for-anthropic-alone")
    Path("models.toml").write_text(f'fast = {{ model = "anthropic/small", url = "{server.url}", stream = false }}')
    server.script(Say("Hi."))
    with tapebus.running(bus, tapebus.Agent("a", "ask", model="fast", models="models.toml")):
        assert bus.request("ask", "hello") == "Hi."
    assert (server.requests[0][0], server.requests[0][1]["model"]) == ("/v1/messages", "small")
    assert "for-anthropic-alone" not in str(server.headers[0])


@pytest.mark.parametrize(
    ("model", "words"),
    [("openai/x", "set OPENAI_API_KEY"), ("opnai/x", "nearest known one is `openai`"), ("x", "PROVIDER/MODEL")],
)
def test_an_agent_whose_model_cannot_work_takes_no_message(bus, model, words):
    with pytest.raises(ValueError, match=words), tapebus.running(bus, tapebus.Agent("a", "ask", model=model)):
        pass


def test_a_tool_whose_result_cannot_be_stored_ends_the_chat_before_it_is_called_again(server, bus):
    agent, refunds = tapebus.Agent("a", "ask", model="openai/test"), []
    agent.tool(name="refund")(lambda: refunds.append(1) or object())
    server.respond = lambda *_: Say(calls=[("refund", "{}")])
    with tapebus.running(bus, agent), pytest.raises(tapebus.Failed, match="cannot be stored"):
        bus.request("ask", "hello")
    assert refunds == [1]
