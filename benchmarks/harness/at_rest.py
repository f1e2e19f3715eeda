"""What watching takes from a job in its stride, by the kernel's own accounts."""

import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks.harness.turns import family
from tests.support.stack import Stack

_RUNNING, _WAITING = 0, 1


def shares_of_a_core(
    stack: Stack,
    command: Sequence[str],
    env: Mapping[str, str],
    services: Sequence[psutil.Process],
    settle_seconds: float,
    seconds: float,
) -> dict[str, float]:
    """`held_up` is for how long the job's own threads, together, were ready and had no core."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with stack.spawn(*command, env=env, **quiet) as process:
        time.sleep(settle_seconds)
        *watchers, job = sorted(family(process.pid), key=lambda each: sum(each.cpu_times()[:2]))
        probe = [each for each in _threads([job]) if _blocks_every_signal(each)]
        parts = {
            "probe": (probe, _RUNNING),
            "launcher": (_threads(watchers), _RUNNING),
            "services": (_threads(services), _RUNNING),
            "held_up": ([each for each in _threads([job]) if each not in probe], _WAITING),
        }
        before = {name: _totals(*part) for name, part in parts.items()}
        time.sleep(seconds)
        after = {name: _totals(*part) for name, part in parts.items()}
    return {
        name: sum(total - before[name][thread] for thread, total in totals.items()) / 1e9 / seconds
        for name, totals in after.items()
    }


def _threads(processes: Iterable[psutil.Process]) -> list[Path]:
    return [thread for each in processes for thread in Path(f"/proc/{each.pid}/task").iterdir()]


def _blocks_every_signal(thread: Path) -> bool:
    return "SigBlk:\tffff" in (thread / "status").read_text()


def _totals(threads: Iterable[Path], column: int) -> dict[Path, int]:
    alive = (thread for thread in threads if thread.exists())
    return {each: int((each / "schedstat").read_text().split()[column]) for each in alive}
