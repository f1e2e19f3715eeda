"""Tells apart the runs that share one Slurm job, such as those of a loop in a batch script."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path


def run_key(environment: Mapping[str, str], series: str, starter: str) -> str:
    """A key that the nth runs of all tasks of a step share, also after the job is requeued.

    `series` names the runs that are counted together. Processes with one `starter` count once.
    """
    get = environment.get
    step = f"slurm {get('SLURM_JOB_ID')} {get('SLURM_STEP_ID')}"
    task = (socket.gethostname(), step, get("SLURM_RESTART_COUNT", "0"), get("SLURM_PROCID"))
    name = hashlib.sha256(repr((os.getuid(), task, series)).encode()).hexdigest()[:32]
    try:
        number = _place_in_list(Path(tempfile.gettempdir(), f"trimtab-slurm-{name}"), starter)
    except OSError:
        # With nowhere to count, peers must still find each other.
        number = 0
    return f"{step} {number}" if number else step


def _place_in_list(file: Path, line: str) -> int:
    """Append a line and return its index. Appending is atomic, so all agree on the order."""
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with os.fdopen(os.open(file, flags, 0o600), "a+") as opened:
        print(line, file=opened, flush=True)
        opened.seek(0)
        return list(dict.fromkeys(opened.read().splitlines())).index(line)
