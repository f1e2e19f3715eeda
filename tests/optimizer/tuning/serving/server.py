"""A server for `tune --serve`: server.py FOLDER PORT MODE SIZE. MODE says how it misbehaves.

It has a child that leaves its process group, as an engine's workers may. Each start adds a line to
FOLDER/starts: its pid, its child's, its port, and how many earlier processes were still there.
"""

import http.server
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

folder, port, mode, size = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
starts = folder / "starts"
earlier = [line.split()[:2] for line in starts.read_text().splitlines()] if starts.exists() else []
alive = sum(Path("/proc", pid).exists() for pids in earlier for pid in pids)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
with starts.open("a") as file:
    print(os.getpid(), child.pid, port, alive, file=file)
print("qps=1000000 with", *sys.argv[5:])
# It loads for as long as it takes to be asked twice.
loading = 2
numbers = itertools.count()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global loading
        if self.path == "/" and mode == "dies":
            print("assertion failed in the engine", file=sys.stderr)
            os._exit(4)
        is_shed = mode == "sheds" and self.path == "/" and next(numbers) % 3 == 2
        self.send_response(503 if loading or is_shed or mode == "loads-for-ever" else 200)
        loading = max(0, loading - 1)
        self.end_headers()
        end = time.process_time() + (0.3 if mode == "busy" and self.path == "/" else 0)
        while time.process_time() < end:
            pass
        self.wfile.write(str(size).encode())


if mode == "exits":
    sys.exit("unknown flag --fast")
if mode == "out-of-memory":
    print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
    sys.exit("Engine core initialization failed. See root cause above.")
if mode == "hangs":
    signal.pause()
if mode == "tcp":
    listener, held = socket.create_server(("127.0.0.1", port)), []
    while True:
        held.append(listener.accept()[0])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
