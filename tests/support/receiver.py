"""A webhook's receiver on loopback, which can refuse, stall and be down."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.waiting import wait_for

# Stands for the token in a real webhook's URL.
SECRET = "T0kenOfTheHook"


class Receiver:
    """`taken` has the bodies that it has accepted, and `seen` the path and headers of every try."""

    def __init__(self, status=200):
        self.status, self.taken, self.seen = status, [], []
        # While this is clear, requests wait.
        self.answering = threading.Event()
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.seen.append((self.path, self.headers))
                receiver.answering.wait()
                status = receiver.status(body) if callable(receiver.status) else receiver.status
                if status is None:
                    return
                if status == 200:
                    receiver.taken.append(body)
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def wait_for(self, count):
        wait_for(lambda: len(self.taken) >= count)
        return list(self.taken)
