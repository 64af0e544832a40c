"""Durable tasks a second from Python, beside honker and redis-py.

    pip install . honker 'redis[hiredis]' && python benches/python.py [CALLERS...]

It needs `redis-server` on the PATH. Each peer runs twice: a call at a time, as its documentation shows, and with all
the callers that are waiting sharing one transaction or pipeline. The better counts.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import honker
import redis.asyncio as redis

import tapebus

SECONDS, ROUNDS = 3, 3
PAYLOAD = {"text": "x" * 1013}
Handle = Callable[[Any], None]


@dataclass
class Queue:
    #: Returns once the message is on disk.
    publish: Callable[[Any], Awaitable[Any]]
    #: How many completions are on disk.
    confirmed: Callable[[], Awaitable[int]]


@contextlib.asynccontextmanager
async def on_tapebus(directory: str, callers: int, handle: Handle) -> AsyncIterator[Queue]:
    agent = tapebus.Agent("worker", "work", concurrency=callers)

    @agent.handler
    async def work(task: tapebus.Task) -> None:
        handle(task.payload)

    async def confirmed() -> int:
        return int((await bus.status())["messages"]["done"])

    async with tapebus.Bus(directory) as bus, tapebus.running(bus, agent):
        yield Queue(lambda payload: bus.publish("work", payload), confirmed)


@contextlib.asynccontextmanager
async def on_peer(
    write: Callable[[list[Any]], Awaitable[None]], take: Callable[[int], Awaitable[int]], callers: int, is_batched: bool
) -> AsyncIterator[Queue]:
    """`write` publishes payloads. `take` claims, handles and acknowledges some, and says how many."""
    waiting: asyncio.Queue[tuple[Any, asyncio.Future[None]]] = asyncio.Queue()
    done = 0

    async def publish(payload: Any) -> None:
        if not is_batched:
            return await write([payload])
        waiting.put_nowait((payload, written := asyncio.get_running_loop().create_future()))
        await written

    async def write_batches() -> None:
        while True:
            batch = [await waiting.get(), *(waiting.get_nowait() for _ in range(waiting.qsize()))]
            await write([payload for payload, _ in batch])
            for _, written in batch:
                if not written.done():
                    written.set_result(None)

    async def work() -> None:
        nonlocal done
        while True:
            taken = await take(callers if is_batched else 1)
            done += taken

    async def confirmed() -> int:
        return done

    async with background([write_batches(), *(work() for _ in range(1 if is_batched else callers))]):
        yield Queue(publish, confirmed)


@contextlib.asynccontextmanager
async def on_honker(directory: str, callers: int, handle: Handle, is_batched: bool) -> AsyncIterator[Queue]:
    database = honker.open(f"{directory}/queue.db")
    queue, arrived = database.queue("work"), asyncio.Event()
    with database.transaction() as transaction:
        # SQLite refuses this within a transaction, and honker gives its writer out in no other way.
        for statement in ["COMMIT", "PRAGMA synchronous=FULL", "BEGIN IMMEDIATE"]:
            transaction.execute(statement)
        assert transaction.query("PRAGMA synchronous") == [{"synchronous": 2}]

    async def write(payloads: list[Any]) -> None:
        with database.transaction() as transaction:
            for payload in payloads:
                queue.enqueue(payload, tx=transaction)
        arrived.set()
        await asyncio.sleep(0)

    async def take(most: int) -> int:
        await arrived.wait()
        if not (jobs := queue.claim_batch("worker", most)):
            arrived.clear()
        for job in jobs:
            handle(job.payload)
        acknowledged: int = queue.ack_batch([job.id for job in jobs], "worker")
        await asyncio.sleep(0)
        return acknowledged

    with contextlib.closing(database):
        async with on_peer(write, take, callers, is_batched) as peer:
            yield peer


@contextlib.asynccontextmanager
async def on_redis(directory: str, callers: int, handle: Handle, is_batched: bool) -> AsyncIterator[Queue]:
    socket = f"{directory}/redis.sock"
    options = ["--port", "0", "--unixsocket", socket, "--save", "", "--appendonly", "yes", "--appendfsync", "always"]
    server = await asyncio.create_subprocess_exec("redis-server", *options, cwd=directory, stdout=subprocess.DEVNULL)
    client = redis.Redis(unix_socket_path=socket, max_connections=4 * callers)

    async def write(payloads: list[Any]) -> None:
        pipeline = client.pipeline(transaction=False)
        for payload in payloads:
            pipeline.xadd("work", {"payload": json.dumps(payload)})
        await pipeline.execute()

    async def take(most: int) -> int:
        [(_, entries)] = await client.xreadgroup("workers", "worker", {"work": ">"}, count=most, block=0)
        for _, fields in entries:
            handle(json.loads(fields[b"payload"]))
        return int(await client.xack("work", "workers", *(id for id, _ in entries)))

    try:
        for _ in range(500):
            await asyncio.sleep(0.01)
            with contextlib.suppress(redis.ConnectionError):
                await client.xgroup_create("work", "workers", mkstream=True)
                break
        async with on_peer(write, take, callers, is_batched) as peer:
            yield peer
    finally:
        await client.aclose()
        server.kill()
        await server.wait()


@contextlib.asynccontextmanager
async def background(loops: list[Any]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(loop) for loop in loops]
    yield
    for failed in (task for task in tasks if task.done()):
        failed.result()
    # A client library may swallow a cancellation.
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)


async def measure(system: Any, callers: int, *options: bool) -> float:
    room = asyncio.Semaphore(4 * callers)

    def handle(payload: Any) -> None:
        assert payload == PAYLOAD
        room.release()

    async def call(queue: Queue) -> None:
        while await room.acquire():
            await queue.publish(PAYLOAD)

    with tempfile.TemporaryDirectory() as directory:
        async with (
            system(directory, callers, handle, *options) as queue,
            background([call(queue) for _ in range(callers)]),
        ):
            started = time.perf_counter()
            await asyncio.sleep(SECONDS)
            return float(await queue.confirmed() / (time.perf_counter() - started))


def main() -> None:
    systems: dict[str, tuple[Any, ...]] = {
        "tapebus": (on_tapebus,),
        "honker": (on_honker, False),
        "honker, batched": (on_honker, True),
        "redis-py": (on_redis, False),
        "redis-py, batched": (on_redis, True),
    }
    print("| Callers |", " | ".join(systems), "| Ratio |\n|" + "--:|" * (len(systems) + 2))
    for callers in map(int, sys.argv[1:] or ["1", "64", "256"]):
        rounds = [
            [asyncio.run(measure(system, callers, *options)) for system, *options in systems.values()]
            for _ in range(ROUNDS)
        ]
        ours, *peers = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
        print(
            f"| {callers} |",
            " | ".join(f"{rate:.0f}" for rate in [ours, *peers]),
            f"| {ours / max(peers):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
