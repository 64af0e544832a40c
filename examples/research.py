"""A planner, two searchers and a writer, on whichever model TAPEBUS_MODEL names.

    TAPEBUS_MODEL=ollama/llama3.2 python examples/research.py "tidal power"

With no topic it serves, so it also runs under `tapebus work` and `tapebus replay`.
"""

import asyncio
import sys

from pydantic import BaseModel, Field

import tapebus
from tapebus import Agent, Target, Task

NOTES = [
    "The Rance tidal power station opened in 1966, and has a peak output of 240 MW.",
    "The Sihwa Lake tidal power station opened in 2011, and has a peak output of 254 MW.",
    "Tides follow the Moon and the Sun, so tidal power can be forecast years ahead.",
]


class Plan(BaseModel):
    questions: list[str] = Field(min_length=1, max_length=3)


def look_up(word: str) -> list[str]:
    """Finds the notes that hold a word."""
    return [note for note in NOTES if word.lower() in note.lower()]


planner = Agent("planner", "research", system="You split a topic into at most three short questions. Answer in JSON.")
writer = Agent("writer", roles="writer", system="You write one short paragraph from what the team has found.")
searchers = [Agent(f"searcher-{n}", "search", system="You answer briefly, from the notes.") for n in (1, 2)]
for searcher in searchers:
    searcher.tool(read_only=True)(look_up)


@planner.handler
async def plan(task: Task, topic: str) -> object:
    plan: Plan = (await task.chat(topic, output=Plan)).value
    scope = await task.open_scope("research", [searcher.name for searcher in searchers])
    await asyncio.gather(*(task.request("search", q, scope_id=scope) for q in plan.questions))
    report = await task.request(Target.role("writer"), f"Write about {topic}.", scope_id=scope)
    await task.bus.close_scope(scope)
    return report


@writer.handler
async def write(task: Task) -> str:
    return (await task.chat(await task.recall(tokens=2000), max_tokens=300)).text


if __name__ == "__main__":
    if topic := " ".join(sys.argv[1:]):
        with tapebus.BlockingBus() as bus, tapebus.running(bus, planner, writer, *searchers):
            print(bus.request("research", topic))
    else:
        tapebus.run(planner, writer, *searchers)
