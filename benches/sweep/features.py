"""The scenarios. Each times some features through any interface, and checks their work once the clock has stopped."""

import contextlib
import itertools
import json
from collections.abc import Callable
from typing import TypeAlias

from .agent import encode, weigh
from .interface import LANES, Interface, Object, Seen, message
from .trial import Trial, check

Scenario: TypeAlias = Callable[[Interface, Trial], None]

SUBSCRIBERS = 3


def deliver(bus: Interface, trial: Trial, feature: str, agents: int = 1, **kind: bool) -> Seen:
    """All is published before any is handled, so that the backlog grows with the count."""
    messages = [message(payload, **kind) for payload in trial.payloads]
    with trial.timing(feature):
        bus.publish(messages)
        seen = bus.work(agents, LANES // agents)
    check("deliveries", sorted(item for log in seen for item in log), list(enumerate(trial.sizes)))
    check("done", bus.counts()["done"], trial.count)
    return seen


def tasks(bus: Interface, trial: Trial) -> None:
    """Then all that works on history, since filling a bus takes longer than most of that."""
    deliver(bus, trial, "tasks")
    for feature, step in {"record": record, "verify": verify, "backup": backup, "index rebuild": rebuild}.items():
        if feature in trial.wanted:
            step(bus, trial)


def record(bus: Interface, trial: Trial) -> None:
    corpus = trial.scratch / "recorded.jsonl"
    with trial.timing("record"):
        bus.record([str(n) for n in range(trial.count)], corpus)
    with corpus.open("rb") as lines:
        cases = [
            (line["message"]["payload"]["n"], line["result"]) for line in map(json.loads, lines) if "result" in line
        ]
    check("cases", sorted(cases), list(enumerate(trial.sizes)))
    check("the payloads are in the corpus", corpus.stat().st_size > trial.size, True)
    corpus.unlink()


def verify(bus: Interface, trial: Trial) -> None:
    with trial.timing("verify"):
        report = bus.verify()
    check("messages and damage", (report["messages"], report["damage"]), (trial.count, []))


def backup(bus: Interface, trial: Trial) -> None:
    with trial.timing("backup"):
        report = bus.backup(trial.scratch / "copy")
    check("the payloads are in the copy", report["bytes"] > trial.size, True)
    with contextlib.closing(type(bus)(trial.scratch / "copy")) as copy:
        check("done in the copy", copy.counts()["done"], trial.count)


def rebuild(bus: Interface, trial: Trial) -> None:
    bus.close()
    (index := bus.directory / "index.redb").unlink()
    with trial.timing("index rebuild"), contextlib.closing(type(bus)(bus.directory)) as opened:
        oldest = opened.show("0")
    check("the oldest result, and the index", (oldest["result"], index.exists()), (trial.sizes[0], True))
    with contextlib.closing(type(bus)(bus.directory)) as opened:
        check("done", opened.counts()["done"], trial.count)


def fan_out(bus: Interface, trial: Trial) -> None:
    """An operation is one copy."""
    bus.work(SUBSCRIBERS)  # Subscriptions last while their agents are away.
    messages = [message(payload, is_topic=True) for payload in trial.payloads]
    with trial.timing("fan-out", SUBSCRIBERS * trial.count, SUBSCRIBERS * trial.size):
        bus.publish(messages)
        seen = bus.work(SUBSCRIBERS)
    check("copies", [sorted(log) for log in seen], [list(enumerate(trial.sizes))] * SUBSCRIBERS)


def sticky(bus: Interface, trial: Trial) -> None:
    first, second = ({n % LANES for n, _ in log} for log in deliver(bus, trial, "sticky", agents=2, is_sticky=True))
    check("conversations that changed agents", first & second, set())


def ordered(bus: Interface, trial: Trial) -> None:
    [log] = deliver(bus, trial, "ordered", is_ordered=True)
    by_lane = sorted(log, key=lambda item: item[0] % LANES)
    check("the order", by_lane, sorted(log, key=lambda item: (item[0] % LANES, item[0])))


def contexts(bus: Interface, trial: Trial) -> None:
    """Conversations grow with the count. Each is read once, whole, and an operation is one of its turns."""
    with trial.timing("context append"):
        bus.append(trial.payloads)
    lanes = range(min(LANES, trial.count))
    with trial.timing("context read"):
        read = bus.contexts([str(lane) for lane in lanes])
    check("turns", [context["state"]["turns"] for context in read], [trial.payloads[lane::LANES] for lane in lanes])


def artifacts(bus: Interface, trial: Trial) -> None:
    contents = [encode(payload) for payload in trial.payloads]
    with trial.timing("artifact put"):
        stored = bus.put(contents)
    check("sizes", [attachment["bytes"] for attachment in stored], trial.sizes)
    with trial.timing("artifact get"):
        fetched = bus.get(trial.count)
    check("the content is the same", fetched == contents, True)


def dead_letters(bus: Interface, trial: Trial) -> None:
    bus.publish([message(payload) for payload in trial.payloads])
    with trial.timing("dead fail"):
        bus.work(answer="fail")
    check("dead", bus.counts()["dead"], trial.count)
    with trial.timing("dead list"):
        letters = [letter["message"] for letter in bus.dead()]
    listed = sorted((int(letter["id"]), weigh(letter["payload"])) for letter in letters)
    check("letters", listed, list(enumerate(trial.sizes)))
    with trial.timing("dead redrive"):
        bus.redrive([letter["id"] for letter in letters])
    counts = bus.counts()
    check("queued and dead", (counts["queued"], counts["dead"]), (trial.count, 0))


def import_chats(bus: Interface, trial: Trial) -> None:
    """An operation is one transcript. A body that is not one becomes what its user says."""
    source, corpus, cases = trial.scratch / "chats.jsonl", trial.scratch / "imported.jsonl", 0
    with source.open("wb") as out:
        for body in (payload["body"] for payload in trial.payloads):
            chat: list[Object] = [{"role": "user", "content": body}, {"role": "assistant", "content": "Yes."}]
            chat = body if isinstance(body, list) else chat
            roles = [turn["role"] for turn in chat]
            cases += list(itertools.pairwise(roles)).count(("user", "assistant"))
            out.write(encode({"messages": chat}) + b"\n")
    with trial.timing("import"):
        report = bus.import_chats(source, corpus)
    check("conversations and cases", (report["conversations"], report["cases"]), (trial.count, cases))
    check("the text is in the corpus", corpus.stat().st_size > trial.size * 0.9, True)


def replay(bus: Interface, trial: Trial) -> None:
    """A case passes only if the agent got as many bytes as were recorded."""
    with (corpus := trial.scratch / "cases.jsonl").open("wb") as out:
        out.write(b'{"tapebus_corpus":1}\n')
        for payload, size in zip(trial.payloads, trial.sizes, strict=True):
            out.write(encode({"message": message(payload), "handled_by": "agent-0", "result": size}) + b"\n")
    with trial.timing("replay"):
        verdict = bus.replay(corpus)
    check("passed and failed", (verdict["passed"], verdict["failed"]), (trial.count, 0))


SCENARIOS: dict[Scenario, list[str]] = {
    tasks: ["tasks", "record", "verify", "backup", "index rebuild"],
    fan_out: ["fan-out"],
    sticky: ["sticky"],
    ordered: ["ordered"],
    contexts: ["context append", "context read"],
    artifacts: ["artifact put", "artifact get"],
    dead_letters: ["dead fail", "dead list", "dead redrive"],
    import_chats: ["import"],
    replay: ["replay"],
}
