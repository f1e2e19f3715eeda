"""A job that does what its first argument names. It prints a line just before."""

import asyncio
import concurrent.futures
import ctypes
import hashlib
import http.server
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path


def sleep():
    time.sleep(10**6)


def hold_the_gil():
    ctypes.PyDLL(None).pause()


def match():
    re.match(r"(x+)+y", "x" * 80)


def spin():
    turns = 0
    while True:
        turns += 1


def poll():
    while not Path("/no/such/file").exists():
        time.sleep(0.05)


def retry():
    began = time.monotonic()
    while not Path("/no/such/file").exists():
        waited = time.monotonic() - began
        pause = min(waited, 0.05)
        time.sleep(pause)


def poll_aloud():
    while not Path("/no/such/file").exists():
        print("waiting", file=sys.stderr, flush=True)
        time.sleep(0.1)


def prepare():
    until = time.monotonic() + 10**6
    while time.monotonic() < until:
        hashlib.pbkdf2_hmac("sha256", b"text", b"salt", 10**6)


def iterate():
    value = b"seed"
    while value:
        value = hashlib.pbkdf2_hmac("sha256", value, b"salt", 20_000)


def score(_item):
    time.sleep(0.01)


def score_items():
    for item in range(10**6):
        score(item)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def take(lock):
    lock.acquire()


def beat():
    while True:
        Path(os.devnull).write_text(".")
        time.sleep(0.5)


def join_beside_a_heartbeat():
    threading.Thread(target=beat, daemon=True).start()
    lock = threading.Lock()
    lock.acquire()
    thread = threading.Thread(target=take, args=[lock], name="saver")
    thread.start()
    thread.join()


def leave_a_thread():
    threading.Thread(target=sleep, name="uploader").start()


def crash_beside_a_thread():
    leave_a_thread()
    raise LookupError


def lose_a_worker():
    multiprocessing.get_context("fork").Pool(1).map(signal.raise_signal, [signal.SIGKILL])


async def take_turns():
    for _ in range(10**6):
        await asyncio.sleep(0.02)


def run_tasks():
    asyncio.run(take_turns())


def wait_for_a_child():
    child = multiprocessing.get_context("fork").Process(target=sleep)
    child.start()
    child.join()


def work(rank):
    (sleep if rank else poll)()


def start_ranks():
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    ranks[0].join()


def receive():
    with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as server:
        while server.recv(100):
            server.send(b".")


def receive_in_a_thread():
    concurrent.futures.ThreadPoolExecutor().submit(download).result()


def download():
    with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as server:
        for _ in server.makefile("rb"):
            server.send(b".")


def serve():
    http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler).serve_forever()


def ask():
    input()


def poll_for_a_file():
    while not Path(sys.argv[2]).exists():
        time.sleep(0.05)


def poll_and_ask():
    poll_for_a_file()
    ask()


if __name__ == "__main__":
    print("ready", flush=True)
    globals()[sys.argv[1]]()
