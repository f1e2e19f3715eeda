"""Runs one case under a watcher, with its rivals for the cores."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import truth
from benchmarks.harness.cases import ENVIRONMENT, Case
from tests.support.stack import Shell

_PATIENCE_SECONDS = 120
_RIVAL = "while True: sum(n * n for n in range(100_000))"


def run_case(
    shell: Shell, case: Case, command: Sequence[str], out: Path, seconds: float
) -> dict[str, Any]:
    """Returns the run's facts, and leaves its error output in `out`."""
    out.mkdir(parents=True)
    began, ticks = time.monotonic(), truth.stolen_and_all_ticks()
    deadline = began + seconds + _PATIENCE_SECONDS
    with ExitStack() as alive:
        errors = alive.enter_context((out / "stderr").open("w"))
        job = alive.enter_context(
            shell.spawn(
                *command, env=ENVIRONMENT, cwd=out, stdout=subprocess.DEVNULL, stderr=errors
            )
        )
        while case.rivals and job.poll() is None and time.monotonic() < deadline:
            if any(step["is_faulty"] for step in truth.read_steps(out, case.rank or 0)):
                break
            time.sleep(0.1)
        for _ in range(case.rivals):
            rival = alive.enter_context(shell.spawn(sys.executable, "-c", _RIVAL))
            if case.rank is not None:
                os.sched_setaffinity(rival.pid, {sorted(os.sched_getaffinity(0))[case.rank]})
        try:
            job.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            job.terminate()  # Launchers pass this on to ranks in sessions of their own.
            time.sleep(5)
    stolen, every = (b - a for a, b in zip(ticks, truth.stolen_and_all_ticks(), strict=True))
    return {
        "status": job.returncode,
        "seconds": time.monotonic() - began,
        "size": truth.fault_size(case, out) if case.fault else None,
        "host": truth.host(case, out, stolen / max(1, every)),
    }
