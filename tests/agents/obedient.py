"""Does what each payload says, however unwise."""

import base64
import os
import time
import zlib

from protocol import call, deliveries, send

for delivery in deliveries():
    lease, order = delivery["lease"], delivery["message"]["payload"]
    if order == "abort":
        os.abort()
    elif order == "hang":
        time.sleep(600)
    elif order == "fail":
        send("fail", lease=lease, error="as told \x1b[31m", retry=False, state={"at": 3})
    elif order == "nan":
        send("complete", lease=lease, result=float("nan"))
    elif order == "environment":
        send("complete", lease=lease, result={name: os.environ.get(name) for name in ("A", "B", "TAPEBUS_REPLAY")})
    elif order == "ask":
        question = {"target": {"type": "capability", "name": "work"}, "payload": "never"}
        send("complete", lease=lease, result=call("request", lease=lease, message=question, timeout_seconds=0.01))
    elif attachments := delivery["message"].get("attachments"):
        first = call("read_artifact", artifact=attachments[0])["result"]
        rest = [call("read_artifact", artifact=attachments[0], part=n)["result"] for n in range(1, first["parts"])]
        send("complete", lease=lease, result=zlib.crc32(b"".join(base64.b64decode(p["data"]) for p in [first, *rest])))
    else:
        print("a stray print \x1b[2J", delivery, flush=True)
        send("complete", lease=lease, result=order)
