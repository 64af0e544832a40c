import tapebus

clerk = tapebus.Agent("clerk", "refund")


@clerk.handler
def refund(task: tapebus.BlockingTask, order: int) -> str:
    amount = task.step("look up", order, lambda: 40)  # Runs once, even across a crash.
    if not task.wait_for("approval"):  # Parks the task, for days if need be.
        return "declined"
    return f"refunded {amount} for order {order}"


with tapebus.BlockingBus() as bus, tapebus.running(bus, clerk):
    task = bus.publish("refund", 1207)
    bus.signal(task["id"], "approval", True)
    print(bus.outcome(task["id"]))
