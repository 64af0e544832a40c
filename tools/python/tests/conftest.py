import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tapebus
from model_server import ModelServer

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """A scratch directory whose bus retries at once, and no address or key but the test's own."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "JOURNAL_STREAM")) or (
            name.startswith("TAPEBUS_") and name != "TAPEBUS_CORPORA"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(Path(tapebus.__file__).parents[1]))
    Path(".tapebus").mkdir(0o700)
    Path(".tapebus/tapebus.toml").write_text('retry_backoff = "1ms"\ndivergence_wait = "500ms"\n')


@pytest.fixture
def bus():
    with tapebus.BlockingBus() as bus:
        yield bus


@pytest.fixture
def server(monkeypatch):
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def start():
    """Starts Python with these arguments, and kills it after the test."""
    started = []

    def start(*arguments, **options):
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def command(*arguments, status=0):
    """Runs the `tapebus` command, and reads its lines of JSON."""
    ran = subprocess.run(
        [sys.executable, "-m", "tapebus", "--json", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert ran.returncode == status, ran.stdout + ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


def wait_until(is_true):
    """Another process or thread is making it true."""
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def corpus(name):
    if "TAPEBUS_CORPORA" not in os.environ:
        pytest.skip("TAPEBUS_CORPORA is not set")
    return Path(os.environ["TAPEBUS_CORPORA"], name)
