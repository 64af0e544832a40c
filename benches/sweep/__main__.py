"""Chooses the rows, runs them and prints the table."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import traceback
from pathlib import Path

import tapebus

from . import __doc__ as description
from .command import Command
from .embedded import Embedded
from .features import SCENARIOS, Scenario, artifacts
from .interface import Interface
from .payloads import COUNTS, bodies_of
from .server import Http
from .trial import Timing, Trial

INTERFACES: dict[str, type[Interface]] = {"Python": Embedded, "HTTP": Http, "CLI": Command}


def run(scenario: Scenario, interface: type[Interface], bodies: list[object], wanted: list[str]) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as scratch:
        trial, directory = Trial(Path(scratch), bodies, wanted), Path(scratch, "bus")
        directory.mkdir(0o700)
        # A backlog outlasts the default wait, and its conversations would then be free to move.
        (directory / "tapebus.toml").write_text('sticky_wait = "1h"\n')
        with contextlib.closing(interface(directory)) as bus:
            scenario(bus, trial)
        return trial.timings


def figures(usual: Timing, large: Timing) -> str:
    ratio = (large.seconds / large.count) / (usual.seconds / usual.count)
    return f"{large.count} | {large.count / large.seconds:.0f} | {large.size / large.seconds / 1e6:.2f} | {ratio:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser("sweep", description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", type=str.lower, help="run only the rows whose names have all of these")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the counts by N, for a smoke run")
    options = parser.parse_args()
    if options.shrink < 1:
        parser.error("--shrink must be at least 1")

    print("| Feature | Interface | Payload | Count | Operations/s | MB/s | Time each, 10x / 1x |")
    print("|---|---|---|--:|--:|--:|--:|", flush=True)
    outcomes: list[bool] = []
    for (scenario, features), name, payload in itertools.product(SCENARIOS.items(), INTERFACES, COUNTS):
        interface = INTERFACES[name]
        wanted = [
            feature
            for feature in features
            if feature not in interface.lacks and {*options.words} <= {*f"{feature} {name} {payload}".lower().split()}
        ]
        if not wanted:
            continue
        # A process for each of thousands of artifacts would take minutes.
        count = min(COUNTS.values()) if (scenario, interface) == (artifacts, Command) else COUNTS[payload]
        count = max(count // options.shrink, 1)
        cells, is_sound = dict.fromkeys(wanted, "skipped: TAPEBUS_CORPORA is not set | | |"), True
        try:
            if bodies := bodies_of(payload, count):
                usual, large = (run(scenario, interface, part, wanted) for part in (bodies[:count], bodies))
                cells = {feature: figures(usual[feature], large[feature]) for feature in wanted}
        except (AssertionError, RuntimeError, OSError, tapebus.Error):
            # One broken scenario should not hide the others' figures.
            traceback.print_exc()
            cells, is_sound = dict.fromkeys(wanted, "FAILED | | |"), False
        outcomes.append(is_sound)
        for feature in wanted:
            print(f"| {feature} | {name} | {payload} | {cells[feature]} |", flush=True)
    if not outcomes:
        parser.error("no row has all of these words")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
