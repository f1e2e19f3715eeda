"""Holds 80 MiB of weights, and answers a request with a batch, which is fullest at size 4."""

import os
import signal
from http.server import BaseHTTPRequestHandler, HTTPServer

# A container's first process ignores SIGTERM by default, and each trial would wait out its grace.
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
weights = b"w" * 80 * 2**20
size = int(os.environ["BATCH_SIZE"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/die":
            os._exit(3)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"x" * size * (8 - size))


print(f"serving batches of {size}")
HTTPServer(("", 8500), Handler).serve_forever()
