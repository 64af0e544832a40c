"""Agents for tests that kill them. Their tools call the model server, which counts."""

import asyncio
import json
import os
import sys
import time
import urllib.request

import tapebus

shop = tapebus.Agent("shop", "shop", model="openai/test", concurrency=2)


def post(path, **body):
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)


@shop.tool
def refund(order: int, reason: str, task):
    return post("/refund", order=order, reason=reason, key=task.key)


@shop.on("in_parallel")
async def in_parallel(task):
    async def branch(order):
        reason = (await task.chat(f"why {order}", tools=[])).text
        return await task.call_tool("refund", order=order, reason=reason)

    orders = [1, 2] if task.attempt == 1 else [2, 1]
    refunds = dict(zip(orders, await asyncio.gather(*map(branch, orders)), strict=True))
    return (await task.chat(f"sum up {sorted(refunds.items())}", tools=[])).text


@shop.on("reworded")
def reworded(task):
    task.call_tool("refund", order=1, reason=f"broken, says attempt {task.attempt}")
    return task.step("notify", None, lambda: post("/notify"))


@shop.on("approve")
def approve(task):
    quote = task.step("quote", task.payload, lambda: post("/quote", order=task.payload))
    return [quote, task.wait_for("approval")]


@shop.on("block")
async def block(task):
    print("blocking", flush=True)
    time.sleep(task.payload)  # noqa: ASYNC251
    return task.attempt


@shop.on("block_a_thread")
def block_a_thread(task):
    print("blocking", flush=True)
    time.sleep(task.payload)
    return task.attempt


@shop.on("task_request")
def serve(task):
    return task.chat(task.payload).text


tapebus.run(shop, drain="--drain" in sys.argv)
