"""Stands in for a model server. It answers any GET with what it was started with.

FAULT=crash|deaf|hog|dies makes it misbehave. FIXED_PORT makes it ignore TRIMTAB_PORT, and with
READY_AFTER=N its first N answers are 503.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

FAULT = os.environ.get("FAULT")
refusals = int(os.environ.get("READY_AFTER", "0"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global refusals
        if FAULT == "dies":
            os._exit(4)
        refusals -= 1
        facts = {"env": dict(os.environ), "args": sys.argv[1:], "cores": [*os.sched_getaffinity(0)]}
        self.send_response(200 if refusals < 0 else 503)
        self.end_headers()
        self.wfile.write(json.dumps(facts).encode())

    def log_message(self, *arguments):
        pass


if FAULT == "crash":
    sys.exit("no such model")
weights = b"w" * (300 * 2**20 if FAULT == "hog" else 0)
if FAULT in ("deaf", "hog"):
    time.sleep(600)
port = int(os.environ.get("FIXED_PORT") or os.environ["TRIMTAB_PORT"])
print("serving")
HTTPServer(("127.0.0.1", port), Handler).serve_forever()
