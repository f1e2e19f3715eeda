"""Runs scripts in forks of one Python, so that PyTorch is imported once and not for each.

    fork_server.py serve SOURCE         runs SOURCE, and then each request on standard input
    fork_server.py ranks N SCRIPT ...   does torchrun's work for one script

It also runs in the frameworks' Python, so it imports nothing of ours.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path


def run_script(words):
    """Does what `python SCRIPT ...` would, except to tear the interpreter down."""
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).parent))
    status = 1
    try:
        runpy.run_path(words[0], run_name="__main__")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def run_ranks(count, words):
    """Returns 0 if each rank did. A `count` of 0 is one process with no rank."""
    if count:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    running = set()
    for rank in range(count or 1):
        if not (pid := os.fork()):
            if count:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            run_script(words)
        running.add(pid)
    while running:
        pid, status = os.wait()
        running.discard(pid)
        if status:
            for peer in running:
                os.kill(peer, signal.SIGKILL)
            return 1
    return 0


def serve(request):
    os.environ.update(request["variables"])
    os.chdir(request["folder"])
    for descriptor, file in enumerate(request["streams"]):
        os.dup2(os.open(file, os.O_RDWR | os.O_APPEND), descriptor)
    return run_ranks(request["ranks"], request["words"])


if __name__ == "__main__":
    mode, argument, *words = sys.argv[1:]
    # Making an optimizer imports the compiler, which takes as long as the rest.
    exec(argument if mode == "serve" else "import torch, torch._dynamo")
    gc.freeze()
    if mode == "ranks":
        os._exit(run_ranks(int(argument), words))
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(serve(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
