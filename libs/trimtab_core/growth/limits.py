"""The limit that a job's growing memory will meet first."""

import os
import re
from enum import Enum
from typing import NamedTuple

from trimtab_core import proc, slurm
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
        Limit(slurm.memory_on_node(os.environ), LimitKind.SLURM),
        *(Limit(int(each), LimitKind.CGROUP) for each in of_cgroups),
        Limit(held_bytes + available, LimitKind.MACHINE),
    ]
    return min((each for each in limits if each.bytes), key=lambda each: each.bytes)
