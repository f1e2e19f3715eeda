"""The functions at fault, and the harmless ones that look like them."""

import atexit
import ctypes
import functools
import hashlib
import json
import os
import queue
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
from story import MIB, OPTIONS, has

_seen = []
_pending = []
_fixtures = {}


def at_start_up() -> None:
    if has("missing_file"):
        read_config()
    if has("stale_lock"):
        acquire_dataset_lock()
    if has("download"):
        download_weights()
    if has("compilation"):
        build_extension()
    if has("preprocessing"):
        tokenize_corpus()


def after_step(step: int) -> None:
    once = {
        "exception": check_labels,
        "assertion": check_loss,
        "exit": functools.partial(sys.exit, 3),
        "segfault": read_header,
        "abort": launch_kernel,
        "burst": merge_shards,
        "memory_error": build_index,
        "queue": wait_for_upload,
        "socket": post_metrics,
        "polling": wait_for_marker,
        "native": flush_native_log,
        "interpreter_lock": compress_in_c,
    }
    if OPTIONS.mishap in once and has(OPTIONS.mishap, step):
        once[OPTIONS.mishap]()
    # The benchmark sends a signal once it is told that the job is under way.
    has("signal", step)
    if has("fast_leak"):
        remember_batch(18)
    if has("slow_leak") or (has("epoch_leak") and step % OPTIONS.epoch == 0):
        remember_batch(1 if OPTIONS.mishap == "slow_leak" else 40)
    if has("sawtooth"):
        buffer_predictions()
    if has("jumps") and step in (150, 350):
        _fixtures[step] = np.ones(150 * MIB, np.uint8)
    if has("lru_cache"):
        embedding_of(step % 200)
    if has("memmap"):
        read_slice(step)


def at_the_end() -> None:
    if has("at_exit"):
        atexit.register(wait_for_upload)


# Crashes


def read_config() -> dict:
    return json.loads(Path("configs/base.json").read_text())


def check_labels() -> None:
    raise ValueError("label 10 is out of range for 10 classes")


def check_loss() -> None:
    assert np.isfinite(float("nan")), "the loss is not finite"


def read_header() -> bytes:
    return ctypes.string_at(8, 16)


def launch_kernel() -> None:
    ctypes.CDLL(None).abort()


def merge_shards() -> int:
    return int(np.ones(1200 * MIB, np.uint8).sum())


def build_index() -> np.ndarray:
    return np.zeros((2**24, 2**24))


# Hangs


def acquire_dataset_lock() -> None:
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def wait_for_upload() -> None:
    queue.Queue().get()


def post_metrics() -> None:
    deaf = socket.create_server(("127.0.0.1", 0))
    with socket.create_connection(deaf.getsockname()) as connection:
        connection.recv(1)


def wait_for_marker() -> None:
    while not Path("shard.done").exists():
        time.sleep(0.5)


def flush_native_log() -> None:
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def compress_in_c() -> None:
    ctypes.PyDLL(None).sleep(3600)


# Memory that grows, and memory that only seems to


def remember_batch(mebibytes: int) -> None:
    _seen.append(np.ones(mebibytes * MIB, np.uint8))


def buffer_predictions() -> None:
    _pending.append(np.ones(2 * MIB, np.uint8))
    if len(_pending) == 100:
        _pending.clear()


@functools.cache
def embedding_of(key: int) -> np.ndarray:
    return np.full(2 * MIB, key, np.uint8)


@functools.cache
def _shard() -> np.memmap:
    return np.memmap("shard.bin", np.uint8, "w+", shape=OPTIONS.steps * MIB)


def read_slice(step: int) -> int:
    return int(_shard()[(step - 1) * MIB : step * MIB : 4096].sum())


# Slow starts


def download_weights() -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{os.environ['WEIGHTS_URL']}/{OPTIONS.start_up:.0f}") as reply:
        Path("weights.bin").write_bytes(reply.read())


def build_extension() -> None:
    """Waits for a compiler, as `torch.utils.cpp_extension` and `torch.compile` do."""
    until = time.monotonic() + OPTIONS.start_up
    compiler = ["nice", sys.executable, "-X", "pycache_prefix=build", "-m", "compileall", "-qqf"]
    while time.monotonic() < until:
        subprocess.run([*compiler, f"{sysconfig.get_path('stdlib')}/asyncio"], check=False)


def tokenize_corpus() -> None:
    os.nice(10)
    until = time.monotonic() + OPTIONS.start_up
    while time.monotonic() < until:
        hashlib.pbkdf2_hmac("sha256", b"document", b"salt", 2_000_000)
