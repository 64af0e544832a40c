"""A whole agent over the session protocol.

tapebus work --agent shouter --capability shout -- python3 examples/shout.py
"""

import json
import sys

for line in sys.stdin:
    frame = json.loads(line)
    if frame["op"] == "deliver":
        result = str(frame["message"]["payload"]).upper()
        answer = {"op": "complete", "lease": frame["lease"], "result": result}
        print(json.dumps(answer), flush=True)
