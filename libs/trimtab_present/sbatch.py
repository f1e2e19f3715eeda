"""A job's advice as flags of `sbatch`."""

import math
from collections import Counter
from collections.abc import Sequence

from trimtab_core.states import CauseName
from trimtab_protos.trimtab.brain.v1 import RoleAdvice
from trimtab_protos.trimtab.collector.v1 import Allocation, Member, Run


def sbatch_flags(
    advice: RoleAdvice | None, latest: Run, members: Sequence[Member]
) -> dict[str, str]:
    """By name, without dashes. `members` are those of the latest run.

    A script may do more than the run, so its time limit is never lowered.
    """
    granted, flags = latest.allocation or Allocation(), {}
    if advice is not None and advice.memory_bytes:
        launchers = [each for each in members if each.owner and each.role == advice.role]
        flags = _sizes(advice, granted.memory_per, launchers)
    has_timed_out = latest.failure is not None and latest.failure.cause == CauseName.TIMED_OUT
    if has_timed_out and granted.time_limit_seconds:
        hours, minutes = divmod(2 * math.ceil(granted.time_limit_seconds / 60), 60)
        flags["time"] = f"{hours}:{minutes:02}:00"
    return flags


def _sizes(advice: RoleAdvice, memory_per: str, launchers: Sequence[Member]) -> dict[str, str]:
    """`sbatch` refuses a flag for memory if the script has another, so the job's own is kept."""
    cores = math.ceil(advice.cpu_cores or advice.requested_cpu_cores or 1)
    mebibytes = (advice.memory_bytes or 0) / 2**20
    gpus = min((each.requested.gpus for each in launchers if each.requested), default=0)
    flags = {"cpus-per-task": str(cores)}
    if memory_per == "cpu":
        return flags | {"mem-per-cpu": f"{math.ceil(mebibytes / cores)}M"}
    if memory_per == "gpu" and gpus:
        return flags | {"mem-per-gpu": f"{math.ceil(mebibytes / gpus)}M"}
    per_node = max(Counter(each.host for each in launchers).values(), default=1)
    if len(launchers) > 1:
        # --mem is for a node, on which Slurm could otherwise put more of the tasks next time.
        flags["ntasks-per-node"] = str(per_node)
    return flags | {"mem": f"{math.ceil(mebibytes * per_node)}M"}
