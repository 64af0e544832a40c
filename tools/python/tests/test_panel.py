"""The web panel in headless Chromium, and what the command says of the same bus."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import tapebus
from conftest import command, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


@pytest.fixture
def link(start):
    with open(".tapebus/tapebus.toml", "a") as settings:
        settings.write('quiet_warning = "200ms"\n')
    server = start("-m", "tapebus", "--json", "serve", "--listen", "127.0.0.1:0", stdout=subprocess.PIPE)
    return json.loads(server.stdout.readline())["panel"]


@pytest.fixture
def bus(link):
    with tapebus.BlockingBus() as bus:
        yield bus


@pytest.fixture
def page(browser, link):
    """Signed in. No script may fail, and nothing may be fetched from elsewhere."""
    page, errors, origin = browser.new_page(), [], link.split("#")[0]
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("request", lambda request: origin in request.url or errors.append(request.url))
    page.goto(link)
    expect(page.get_by_text("Missed heartbeats")).to_be_visible()
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def gate():
    """Holds handlers until it is set."""
    return threading.Event()


@pytest.fixture
def agent(bus, gate):
    def agent(name, capability, handler):
        made = tapebus.Agent(name, capabilities=[capability])
        made.handler(handler)
        team.enter_context(tapebus.running(bus, made))
        wait_until(lambda: any(found["agent_id"] == name for found in bus.status()["agents"]))

    with contextlib.ExitStack() as team:
        yield agent
        gate.set()


def visit(page, place):
    page.evaluate("place => location.hash = place", place)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def printed(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tapebus", *arguments], capture_output=True, text=True, check=True
    ).stdout


def fail(task):
    raise ValueError(task.payload)


def test_four_faults_are_named_by_status_and_shown_by_trace_and_the_panel(agent, bus, page, gate):
    agent("checker", "factcheck", lambda task: 1)
    agent("sleeper", "nap", lambda task: gate.wait())
    agent("writer", "write", lambda task: 1)
    agent("breaker", "break", fail)
    command("pause", "--agent", "writer")
    for capability in ["fact_check", "nap", "write", "break"]:
        bus.publish(capability, "no luck", id=capability)
    faults = {
        "fact_check": "no agent has it; capability factcheck is online",
        "nap": "agent sleeper may be hung",
        "write": "agent writer is paused",
        "break": "ValueError: no luck",
    }
    wait_until(lambda: bus.show("break")["state"] == "dead")
    for id, words in faults.items():
        wait_until(lambda: re.search(f"! .*{words}.*\n  trace {id}\n", printed("status")))  # noqa: B023
        assert words in printed("trace", id)
        visit(page, "#/")
        page.get_by_role("listitem").filter(has_text=words).get_by_role("link").first.click()
        expect(page.get_by_role("heading", name=f"Trace {id}")).to_be_visible()
        expect(row(page, words)).to_be_visible()


def test_a_live_task_is_followed_to_its_end_and_downloaded(agent, bus, page, gate):
    agent("searcher", "search", lambda task: gate.wait() and "found")
    agent("planner", "plan", lambda task: task.request("search", 12345678901234567891))
    bus.publish("plan", "tides", id="job")
    expect(page.locator(".edge[data-state=awaited]")).to_have_text(re.compile("planner → searcher"))
    page.keyboard.press("2")
    expect(row(page, "waiting").get_by_role("cell", name="searcher", exact=True).last).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("job\n")
    expect(page.locator(".timeline .badge")).to_have_text(["accepted", "accepted"])
    gate.set()
    expect(page.locator(".badge")).to_have_text(["done", "done"])

    with page.expect_download() as download:
        page.get_by_role("button", name="Download as a corpus").click()
    command("record", "--trace", "job", "--output", "job.jsonl")
    assert Path(download.value.path()).read_text() == Path("job.jsonl").read_text()
    page.get_by_role("link", name="search", exact=True).click()
    expect(page.locator("pre")).to_have_text(["12345678901234567891", '"found"'])


def test_a_dead_letter_is_read_and_redriven(agent, bus, page, gate):
    def handle(task):
        task.report_state({"mood": "grim"})
        return "mended" if gate.is_set() else fail(task)

    agent("breaker", "break", handle)
    bus.publish("break", "no luck", id="job")
    page.get_by_role("link", name="Dead letters").click()
    page.get_by_role("link", name="job").click()
    expect(page.locator("pre").last).to_contain_text("grim")
    gate.set()
    page.get_by_role("button", name="Redrive").click()
    expect(page.locator("pre").last).to_have_text('"mended"')
    assert bus.show("job")["state"] == "done"


def test_an_agent_is_paused_stepped_and_resumed_by_keyboard(agent, bus, page):
    agent("writer", "write", lambda task: 1)
    page.keyboard.press("2")
    page.get_by_role("button", name="Pause").focus()
    page.keyboard.press("Enter")
    expect(page.locator(".badge")).to_have_text("paused")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    for id in "abc":
        bus.publish("write", 1, id=id)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    wait_until(lambda: bus.show("a")["state"] == "done")
    assert bus.show("b")["state"] == "queued"
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    wait_until(lambda: bus.show("c")["state"] == "done")


def test_a_human_writes_into_a_scope_and_a_refresh_keeps_what_is_typed(agent, bus, page):
    heard = []
    agent("writer", "write", lambda task: heard.append((task.message["source"], task.payload)))
    command("scope", "open", "room/1", "--member", "writer")
    page.keyboard.press("5")
    page.get_by_role("link", name="room/1").click()
    page.get_by_label("Write to writer").fill("be brief")
    command("say", "room/1", "first")
    expect(row(page, "first")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(row(page, "be brief")).to_contain_text("done")
    assert heard == [("human", {"text": "first"}), ("human", {"text": "be brief"})]


def test_markup_in_names_payloads_and_errors_stays_text(agent, bus, page):
    agent(MARKUP, MARKUP, fail)
    command("scope", "open", MARKUP, "--member", MARKUP)
    bus.publish(MARKUP, MARKUP, id=MARKUP, scope_id=MARKUP, tags={MARKUP: MARKUP})
    wait_until(lambda: bus.show(MARKUP)["state"] == "dead")
    named = urllib.parse.quote(MARKUP, safe="")
    for place in ["", "agents", "messages", "dead", "scopes", f"scopes/{named}", f"trace/{named}", f"message/{named}"]:
        page.locator("main").evaluate("main => main.replaceChildren()")
        visit(page, f"#/{place}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main")).not_to_contain_text("cannot be shown")
        expect(page.locator("main img, main b")).to_have_count(0)


def test_a_link_signs_in_once_and_is_no_token(browser, link, page):
    other = browser.new_page()
    other.goto(link)
    expect(other.get_by_role("status")).to_contain_text("has been used")
    fresh = command("panel")[0]["panel"]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch("/v1/status", fresh.rsplit("/", 1)[1])
    other.goto(fresh)
    other.get_by_role("button", name="Sign out").click()
    expect(other.get_by_role("heading", name="Sign in")).to_be_visible()
    assert [token["grant"]["note"] for token in command("token", "list")] == ["server.json", "panel"]
    assert "sign-in" not in page.url


def fetch(path, token=None):
    server = json.loads(Path(".tapebus/server.json").read_text())
    request = urllib.request.Request(
        server["url"] + path, headers={"authorization": f"Bearer {token or server['token']}"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()


def test_metrics_parse_and_agree_with_stats(agent, bus):
    name, usage = 'a"b\\c', {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    agent(name, "ask", lambda task: task.step("model", None, lambda: usage) if task.attempt > 1 else fail(task))
    for _ in range(3):
        bus.request("ask", 1)
    bus.publish("nobody", 1)
    samples = [sample for family in text_string_to_metric_families(fetch("/metrics")) for sample in family.samples]

    def value(metric, **labels):
        (found,) = [s.value for s in samples if s.name == f"tapebus_{metric}" and labels.items() <= s.labels.items()]
        return found

    assert [value("attempts_total", name=name, outcome=outcome) for outcome in ["done", "failed"]] == [3, 3]
    assert value("attempt_seconds_bucket", name="ask", le="+Inf") == 6
    assert value("tokens_total", name=name, direction="input") == 21
    assert (value("queue_depth", name="nobody"), value("messages", state="queued"), value("problems")) == (1, 1, 1)
    for stats in [command("stats")[0], bus.stats()]:
        for (record,) in [stats["agents"], stats["targets"]]:
            assert (record["success_rate"], record["usage"]) == (0.5, {"input_tokens": 21, "output_tokens": 6})
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch("/metrics", command("token", "create", "--agent", "other")[0]["token"])
