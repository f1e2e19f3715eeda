"""Adds what Slurm has granted to a member's request to join its run."""

from collections.abc import Mapping
from datetime import UTC, datetime

from trimtab_core import slurm
from trimtab_protos.trimtab.collector.v1 import Allocation, JoinRequest, Resources

_MAX_NAME_CHARACTERS = 60
_UNITS = ("node", "cpu", "gpu")


def add_allocation(request: JoinRequest, environment: Mapping[str, str]) -> None:
    """What the user has stated as the member's request stays."""
    if not (job_id := slurm.job_id(environment)) or request.member is None:
        return

    def name(variable: str) -> str:
        text = "".join(filter(str.isprintable, environment.get(f"SLURM_{variable}", "")))
        return text[:_MAX_NAME_CHARACTERS].strip()

    request.allocation = Allocation(
        scheduler="slurm",
        id=job_id,
        account=name("JOB_ACCOUNT"),
        queue=name("JOB_PARTITION"),
        nodes=slurm.number(environment, "STEP_NUM_NODES") or 1,
        tasks=slurm.number(environment, "STEP_NUM_TASKS") or 1,
        step=name("STEP_ID"),
        memory_per=next((each for each in _UNITS if name(f"MEM_PER_{each.upper()}")), ""),
    )
    # Slurm sets these since 23.02.
    start, end = (slurm.number(environment, f"JOB_{each}_TIME") for each in ("START", "END"))
    set_time_limit(request.allocation, start, end)
    if request.member.owner:
        stated, held = request.member.requested or Resources(), slurm.share(environment)
        request.member.requested = Resources(
            stated.cpu_cores or held.cpu_cores, stated.memory_bytes or held.memory_bytes, held.gpus
        )


def set_time_limit(allocation: Allocation, start: int, end: int) -> None:
    """From Unix times. Slurm has a job without a limit end after a year."""
    if start and 0 < end - start < 365 * 86400 and end < 2**33:
        allocation.time_limit_seconds = end - start
        allocation.ends_at = datetime.fromtimestamp(end, UTC)
