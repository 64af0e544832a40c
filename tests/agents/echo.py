"""Returns each payload, and notes each start and each confirmed completion in a file."""

import os
import sys

from protocol import call, deliveries

journal = os.open(sys.argv[1] if sys.argv[1:] else os.devnull, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for delivery in deliveries():
    message = delivery["message"]
    os.write(journal, f"start {message['id']}\n".encode())
    if "error" not in call("complete", lease=delivery["lease"], result=message["payload"]):
        os.write(journal, f"confirmed {message['id']}\n".encode())
