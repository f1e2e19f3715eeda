"""What Slurm's variables say of a process: its run, its node and its part of the allocation."""

import hashlib
import os
import re
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trimtab_core import proc


class Share(NamedTuple):
    """One task's part of what its step holds on its node. 0 means not known."""

    cpu_cores: float = 0
    memory_bytes: int = 0
    gpus: float = 0


def is_on_a_node(environment: Mapping[str, str]) -> bool:
    """False also in the shell of `salloc`, which has a job and runs outside it."""
    return bool(environment.get("SLURM_JOB_ID") and environment.get("SLURMD_NODENAME"))


def host_name(environment: Mapping[str, str]) -> str:
    """In a task of Slurm's, the node's name, which is what `--exclude` and `scontrol` take.

    A launcher such as MPI's may copy the variables to other nodes, where the task is no ancestor.
    """
    task, pid = number(environment, "TASK_PID"), os.getpid()
    while task and pid and pid != task:
        process = proc.read_process(pid)
        pid = process.parent if process else 0
    is_in_task = task and pid and is_on_a_node(environment)
    return environment["SLURMD_NODENAME"] if is_in_task else socket.gethostname()


def job_id(environment: Mapping[str, str]) -> str:
    """As `squeue` shows it: 81, or 81_3 for a task of an array."""
    array, task = (environment.get(f"SLURM_ARRAY_{each}_ID") for each in ("JOB", "TASK"))
    found = f"{array}_{task}" if array and task else environment.get("SLURM_JOB_ID", "")
    return found if re.fullmatch("[0-9_]{1,40}", found) else ""


def share(environment: Mapping[str, str]) -> Share:
    """A batch script counts as the one task of its node."""
    if not is_on_a_node(environment):
        return Share()
    tasks = environment.get("SLURM_GTIDS", "").count(",") + 1
    gpus = max(number(environment, "GPUS_ON_NODE") / tasks, number(environment, "GPUS_PER_TASK"))
    cores = number(environment, "CPUS_ON_NODE")
    return Share(cores / tasks, memory_on_node(environment) // tasks, gpus)


def memory_on_node(environment: Mapping[str, str]) -> int:
    """What Slurm has granted on this node, or 0. Its variables are in MiB."""
    return 2**20 * (
        number(environment, "MEM_PER_NODE")
        or number(environment, "MEM_PER_CPU") * number(environment, "CPUS_ON_NODE")
        or number(environment, "MEM_PER_GPU") * number(environment, "GPUS_ON_NODE")
    )


def number(environment: Mapping[str, str], name: str) -> int:
    """The value of SLURM_NAME, or 0 if that is no plain number."""
    text = environment.get(f"SLURM_{name}", "")
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else 0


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
