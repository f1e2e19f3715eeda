"""The tests' side of `fork_server.py`."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.stack import Shell

SERVER = Path(__file__).with_name("fork_server.py")
IMPORT_TORCH = "import torch, torch._dynamo"
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@contextmanager
def fork_server(source=IMPORT_TORCH, python=sys.executable, variables=VARIABLES):
    """Yields a function that runs a script, which must succeed, in a fork made after `source`."""

    def run(*words, ranks=0, env=None, cwd=None, typed=""):
        with tempfile.TemporaryDirectory() as folder:
            streams = [Path(folder, name) for name in ("input", "output", "errors")]
            for stream, text in zip(streams, (typed, "", ""), strict=True):
                stream.write_text(text)
            request = {
                "words": words,
                "ranks": ranks,
                "variables": env or {},
                "folder": cwd or folder,
                "streams": streams,
            }
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            done = subprocess.CompletedProcess(words, status, *map(Path.read_text, streams[1:]))
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    with Shell(**variables).spawn(python, SERVER, "serve", source) as server:
        yield run
