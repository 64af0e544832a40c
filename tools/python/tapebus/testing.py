"""Recorded traffic as a regression test.

    from tapebus import testing

    test_writer = testing.cases("writer.jsonl", writer, ignore="$.result.text")

The agents run in this process, so unlike under `tapebus replay` they can read all of its environment.
"""

import asyncio
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from . import _native as native
from ._agent import Agent
from ._json import dumps, loads
from ._messages import Object, names
from ._team import Jobs
from ._waiting import ASYNC, THREADS, refusing

__all__ = ["cases", "replay"]


def _options(
    corpus: str | os.PathLike[str],
    *,
    cases: str | Iterable[str] = (),
    live: str | Iterable[str] = (),
    judge: str | None = None,
    nearest: bool = False,
    concurrency: int = 1,
    timeout: float | None = None,
    repeat: int = 1,
    pass_rate: float = 1.0,
    **rules: Any,
) -> str:
    named = {"corpus": os.fspath(corpus), "cases": names(cases), "live": names(live), "rules": rules, "judge": judge}
    return dumps(
        {
            **named,
            "nearest": nearest,
            "concurrency": concurrency,
            "timeout": timeout,
            "repeat": repeat,
            "pass_rate": pass_rate,
        }
    )


def _with_team(agents: tuple[Agent, ...], use: Callable[[native.Team], Any]) -> Any:
    """On a loop of its own, since the caller may be within one."""

    async def main() -> Any:
        jobs = Jobs(agents, drain=False)
        try:
            used = use(jobs.team)
            return await used if asyncio.iscoroutine(used) else used
        finally:
            jobs.close()

    return THREADS.submit(lambda: asyncio.run(main())).result()


def replay(corpus: str | os.PathLike[str], *agents: Agent, **options: Any) -> Object:
    """Replays a corpus, and returns what `tapebus replay --json` prints, with a `report` in words for each case.

    The options are the keys of a rules file, and `cases`, `live`, `judge`, `nearest`, `concurrency`, `timeout`,
    `repeat` and `pass_rate`. The rules beside the corpus apply too.
    """
    told = loads(_with_team(agents, lambda team: ASYNC.settle(native.replay, team, _options(corpus, **options))))
    verdict: Object = told["verdict"]
    for result, report in zip(verdict["results"], told["reports"], strict=True):
        result["report"] = report
    return verdict


def cases(corpus: str | os.PathLike[str], *agents: Agent, **options: Any) -> Callable[..., None]:
    """A pytest test for each case, to assign to a name that starts with `test`. The options are those of `replay`.

    The first to run replays all that pytest has selected.
    """
    import pytest

    ids: list[str] = _with_team(agents, lambda team: refusing(native.case_ids, team, _options(corpus, **options)))
    failures: dict[str, list[str]] = {}

    def run(selected: list[str]) -> None:
        is_whole, roots = len(selected) == len(ids), set(ids)
        verdict = replay(corpus, *agents, **(options if is_whole else {**options, "cases": selected}))
        for result in verdict["results"]:
            # The other agents' cases follow the one that led to them.
            if result["id"] in roots:
                reports = failures[result["id"]] = []
            reports += [] if result["passed"] else [result["report"]]
        for rule in verdict["unmatched_rules"] if is_whole else []:
            warnings.warn(f"this rule matched nothing: {rule}", stacklevel=1)

    def test(case: str, request: pytest.FixtureRequest) -> None:
        if case not in failures:
            items: list[Any] = request.session.items
            run([item.callspec.params["case"] for item in items if getattr(item, "function", None) is test])
        if failures[case]:
            pytest.fail("".join(failures[case]), pytrace=False)

    return pytest.mark.parametrize("case", ids)(test)
