import json

import pytest

import tapebus
from conftest import corpus
from model_server import Say
from tapebus import Agent, Target


def cost(turns):
    """Counted apart from the bus's own sum, with what the manual says that framing costs."""
    calls = [call["function"] for turn in turns for call in turn.get("tool_calls", [])]
    texts = [turn["content"] for turn in turns] + [text for call in calls for text in call.values()]
    return 8 * (len(turns) + len(calls)) + sum(map(tapebus.estimate_tokens, texts))


def assert_calls_and_results_are_together(turns):
    awaited = []
    for turn in turns:
        if turn["role"] == "tool":
            awaited.remove(turn["tool_call_id"])
        else:
            assert not awaited
            awaited = [call["id"] for call in turn.get("tool_calls", [])]
    assert not awaited


def holds(turns, wanted):
    """Whole, or with its middle marked as cut."""
    ends = (turn["content"].partition(" […] ") for turn in turns)
    return any(
        start and wanted.startswith(start) and wanted.endswith(end) if cut else start == wanted
        for start, cut, end in ends
    )


@pytest.fixture
def remembering(server, bus):
    # Far more than it was asked for.
    server.respond = lambda *_: Say("A long summary. " * 200)
    agent, recalled = Agent("me", "me", model="openai/test"), []
    agent.on("condense")(lambda task: task.condense(**task.payload))
    # As its result, a memory would be the next one's last reply.
    agent.on("recall")(lambda task: recalled.append(task.recall(int(task.message["tags"]["tokens"]))))
    agent.on("answer")(lambda task: task.call_tool("lookup", n=task.payload) and f"answer {task.payload}")
    agent.handler(lambda task: None)
    agent.tool(name="lookup", read_only=True)(lambda n: f"result {n}")
    bus.open_scope("s", "me")

    def recall(tokens, scope="s"):
        bus.request("me", "What next?", type="recall", scope_id=scope, tags={"tokens": str(tokens)})
        return recalled.pop()

    with tapebus.running(bus, agent):
        yield recall


def test_a_scope_is_recalled_as_the_agents_side_of_a_chat_and_old_summaries_are_not_paid_for_again(
    remembering, bus, server
):
    bus.request("me", "The first task.", scope_id="s")
    bus.publish("nobody", "Not for its eyes.", scope_id="s", access_scope=["hr"])
    bus.publish("nobody", "In no scope.")
    for n in range(40):
        bus.request("me", n, type="answer", scope_id="s", source="boss", tags={"important": "yes"} if n == 7 else {})
    everything = remembering(10_000)
    assert [turn["content"] for turn in everything[:5]] == ["The first task.", "boss: 0", "", "result 0", "answer 0"]
    assert (len(everything), server.requests) == (162, [])

    turns = remembering(400)
    assert cost(turns) <= 400
    assert all(
        holds(turns, text)
        for text in ["The first task.", "boss: 7", "answer 7", "result 39", "answer 39", "What next?"]
    )
    assert turns[1]["content"].startswith("Summary of the earlier messages:\nA long summary.")
    assert_calls_and_results_are_together(turns)
    assert "boss: 8" in str(server.requests) and "eyes" not in str(server.requests)

    before = len(server.requests)
    remembering(400)
    assert before > 3 and len(server.requests) - before <= 2


def test_a_budget_too_small_for_what_must_be_kept_is_refused(remembering, bus):
    with pytest.raises(tapebus.Failed, match="too small for the 30 turns"):
        bus.request(
            "me", {"turns": [{"role": "user", "content": "x", "important": True}] * 30, "tokens": 100}, type="condense"
        )


@pytest.mark.parametrize("tokens", [1500, 4000])
def test_the_airline_conversations_keep_what_matters_within_budget(remembering, bus, server, tokens):
    server.respond = lambda *_: Say("A summary.")
    runs, summarised = json.loads(corpus("tau-bench-airline/gpt-4o-airline.json").read_text()), 0
    for run in runs:
        chat = [{**turn, "content": turn["content"] or ""} for turn in run["traj"] if turn["role"] != "system"]
        important = [turn for turn in chat if turn["role"] == "user"][1]
        important["important"] = True
        turns = bus.request("me", {"turns": chat, "tokens": tokens}, type="condense")

        assert cost(turns) <= tokens
        assert_calls_and_results_are_together(turns)
        of_role = {
            role: [turn["content"] for turn in chat if turn["role"] == role and turn["content"]]
            for role in ["user", "assistant", "tool"]
        }
        for wanted in [
            of_role["user"][0],
            important["content"],
            *of_role["assistant"][-1:],
            *[turn["content"] for turn in chat if turn["role"] == "tool"][-1:],
        ]:
            assert holds(turns, wanted)
        has_summary = any(turn["content"].startswith("Summary of") for turn in turns)
        assert has_summary == (len(turns) != len(chat) or not all(holds(turns, turn["content"]) for turn in chat))
        summarised += has_summary
    assert summarised > 50


def test_the_negotiations_keep_what_matters_within_budget(remembering, bus):
    for path in sorted(corpus("llm-deliberation").glob("*/*.json")):
        rounds, scope = json.loads(path.read_text())["rounds"], path.stem
        bus.open_scope(scope, "me")
        for n, spoken in enumerate(rounds):
            tags = {"important": "yes"} if n == 3 else {}
            bus.publish(Target.scope(scope), spoken["public_answer"], source=spoken["agent"], tags=tags)
        turns = remembering(2000, scope)

        assert cost(turns) <= 2000
        assert all(holds(turns, f"{spoken['agent']}: {spoken['public_answer']}") for spoken in rounds[:4:3])
        assert turns[-1]["content"] == "What next?"
        assert any(turn["content"].startswith("Summary of") for turn in turns) or len(turns) == len(rounds) + 1
