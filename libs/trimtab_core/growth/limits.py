"""The limit that a job's growing memory will meet first."""

import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from trimtab_core import proc
from trimtab_core.cgroups import cgroup_files

_AVAILABLE = re.compile(rb"^(?:MemAvailable|SwapFree):\s+(\d+) kB", re.MULTILINE)


class LimitKind(Enum):
    GIVEN = "--memory"
    SLURM = "slurm"
    CGROUP = "cgroup"
    MACHINE = "machine"
    GPU = "gpu"


class Limit(NamedTuple):
    bytes: int
    kind: LimitKind


def host_limit(given_bytes: int, held_bytes: int) -> Limit:
    """`given_bytes` is the launcher's own limit, or 0, and `held_bytes` what the job holds now."""
    available = sum(map(int, _AVAILABLE.findall(proc.read("/proc/meminfo")))) * 1024
    files = cgroup_files("memory.limit_in_bytes", "memory.max")
    of_cgroups = [text for file in files if (text := proc.read(str(file)).strip()).isdigit()]
    # Of equal limits the first is named: Slurm's is usually a cgroup's too.
    limits = [
        Limit(given_bytes, LimitKind.GIVEN),
        Limit(slurm_limit(os.environ), LimitKind.SLURM),
        *(Limit(int(each), LimitKind.CGROUP) for each in of_cgroups),
        Limit(held_bytes + available, LimitKind.MACHINE),
    ]
    return min((each for each in limits if each.bytes), key=lambda each: each.bytes)


def slurm_limit(environment: Mapping[str, str]) -> int:
    """What Slurm has granted on this node, or 0. Its variables are in MiB."""

    def number(name: str) -> int:
        text = environment.get(f"SLURM_{name}", "")
        return int(text) if re.fullmatch("[0-9]{1,12}", text) else 0

    return 2**20 * (
        number("MEM_PER_NODE")
        or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
        or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    )
