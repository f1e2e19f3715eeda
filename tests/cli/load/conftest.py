import json
import os
import subprocess
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.stack import TRIMTAB

Request = namedtuple("Request", "method path headers body")
_FOREIGN = ("TRIMTAB_", "ServiceName", "RequestTemplate", "TrialName", "Namespace")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.counting:
            self.server.requests.append(Request(self.command, self.path, self.headers, body))
            number = len(self.server.requests)
        status = self.server.respond(number)
        if isinstance(status, bytes):
            self.wfile.write(status)
            self.close_connection = True
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST = do_PUT = answer  # noqa: N815

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`respond` gets the request's number, from 1, and returns a status or raw bytes."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/"
        self.requests = []
        self.counting = threading.Lock()
        self.respond = lambda number: 200
        self.closing = threading.Event()

    def hang(self):
        self.closing.wait()
        return b""

    def stop(self):
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, client_address):
        """A client that gave up on a request is no error here."""


@pytest.fixture
def server():
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.closing.set()
        running.stop()


@pytest.fixture
def load(tmp_path):
    """Runs `trimtab load` with no service in reach."""

    def run(*arguments, status=0, **variables):
        env = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        done = subprocess.run(
            [TRIMTAB, "load", *map(str, arguments)],
            env={**env, "TRIMTAB_HOME": str(tmp_path / "home"), **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        assert status in (None, done.returncode), done.stderr
        assert "Traceback" not in done.stderr
        assert not (tmp_path / "home").exists()
        return json.loads(done.stdout) if "--json" in arguments else done

    return run
