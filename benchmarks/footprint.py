"""The CPU and memory that a running suite's processes take."""

import json
from pathlib import Path

import psutil

from tests.support.stack import Stack
from trimtab_core.access.sign_in import CONSOLE
from trimtab_core.rpc.discovery import SERVICES

OUR_PROCESSES = (*(service.name for service in SERVICES), CONSOLE)


def pids(stack: Stack) -> dict[str, int]:
    """By name: the services, the console, MongoDB, NATS and their supervisor."""
    state = json.loads((stack.home / "run/state.json").read_text())
    return {name: each["pid"] for name, each in state["processes"].items()} | {
        "supervisor": state["pid"]
    }


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in the kernel too, and without its children."""
    used = psutil.Process(pid).cpu_times()
    return used.user + used.system


def peak_resident_mb(pid: int) -> float:
    """The kernel's high-water mark, which misses no spike. 0 for a process that has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    kibibytes = status.partition("VmHWM:")[2].split(maxsplit=1)
    return int(kibibytes[0]) * 1024 / 1e6 if kibibytes else 0


def resident_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6
