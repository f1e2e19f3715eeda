"""Works out which job, run and rank a process is, from what its launcher put in the environment."""

import os
import re
import socket
import uuid
from collections.abc import Mapping, Sequence

from trimtab_core import proc, slurm
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier

JOB_VARIABLE = "TRIMTAB_JOB"
RUN_VARIABLE = "TRIMTAB_RUN_ID"
ROLE_VARIABLE = "TRIMTAB_ROLE"
LABELS_VARIABLE = "TRIMTAB_LABELS"
# Set by `trimtab run`, which then measures the ranks and decides when the run ends.
LAUNCHER_VARIABLE = "TRIMTAB_LAUNCHER"
# The launcher's process, which tells its descendants from what `srun` or `ssh` gave its variables.
LAUNCHER_PROCESS_VARIABLE = "TRIMTAB_LAUNCHER_PROCESS"
# Tells the processes that a rank starts which rank that was.
JOINED_VARIABLE = "TRIMTAB_JOINED_AS"
MAX_RANK = 2**20

_TORCHRUN_FLAG = re.compile(r"--(nnodes|rdzv[-_]id|master[-_]port)[= ](\S+)")
_RUN_NAMESPACE = uuid.UUID("0b0e7d0c-6d1c-4f0e-9d53-7a1f4c3b8e21")
_DERIVED_MARK = "a7ab7e1d"


def find_run_id(
    job: str,
    environment: Mapping[str, str],
    *,
    has_peers: bool = False,
    part: str = "",
    command: Sequence[str] = (),
) -> str:
    """The run's id, which every process of the run works out alike.

    `has_peers` says that this is one of several ranks, `part` is its role and rank, and `command`
    is what a launcher will run. Under Slurm, each call begins another run.
    """
    get = environment.get
    # A nested `trimtab run` of another job inherits the outer one's id, which is not its own.
    is_nested = get(LAUNCHER_VARIABLE) and get(JOB_VARIABLE) != job
    if get(RUN_VARIABLE) and not is_nested:
        return check_identifier(environment[RUN_VARIABLE], RUN_VARIABLE)
    if get("MINDX_TASK_ID"):
        # The Kubernetes job's uid, by which ClusterD's clients subscribe.
        return check_identifier(environment["MINDX_TASK_ID"], "MINDX_TASK_ID")
    # Slurm's usual recipe passes the job's id to torchrun, which then tells no two runs apart.
    if get("TORCHELASTIC_RUN_ID", "none") not in ("none", get("SLURM_JOB_ID")):
        return derived_run_id(job, f"torchrun {get('TORCHELASTIC_RUN_ID')}")
    if get("SLURM_JOB_ID"):
        if "TORCHELASTIC_RUN_ID" in environment:
            # The workers that one agent starts, and starts again, are one run.
            return derived_run_id(job, slurm.run_key(environment, job, _parent()))
        series = f"{job} {part} {get('MASTER_PORT') if has_peers else ''}"
        return derived_run_id(job, slurm.run_key(environment, series, str(uuid.uuid4())))
    if rendezvous := _rendezvous_in(command):
        return derived_run_id(job, rendezvous)
    return derived_run_id(job, _what_peers_share(environment)) if has_peers else str(uuid.uuid4())


def derived_run_id(job: str, key: str) -> str:
    """Others can work such an id out too, so its end says which namespace alone may use it."""
    digits = uuid.uuid5(_RUN_NAMESPACE, f"{job} {key}").hex
    return str(uuid.UUID(f"{digits[:16]}{_DERIVED_MARK}{_namespace_digits(job)}"))


def is_reserved_for_others(run_id: str, job: str) -> bool:
    """Whether the id was derived for a job of another namespace."""
    end = run_id.replace("-", "")[16:]
    return end.startswith(_DERIVED_MARK) and end != f"{_DERIVED_MARK}{_namespace_digits(job)}"


def _namespace_digits(job: str) -> str:
    return uuid.uuid5(_RUN_NAMESPACE, job.partition("/")[0]).hex[:8]


def find_number(environment: Mapping[str, str], variable: str) -> int | None:
    text = environment.get(variable, "").strip()
    if text and (not text.isdecimal() or len(text) > 7):
        raise InvalidInputError(f"{variable}: {text!r} must be a whole number from 0")
    return int(text) if text else None


def find_restarts(environment: Mapping[str, str]) -> int:
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return sum(find_number(environment, variable) or 0 for variable in counts)


def _rendezvous_in(command: Sequence[str]) -> str | None:
    """A multi-node torchrun's rendezvous, from its flags: it sets no variable until it starts."""
    flags = {
        name.replace("_", "-"): value
        for name, value in reversed(_TORCHRUN_FLAG.findall(" ".join(command)))
    }
    return None if flags.pop("nnodes", "1") in ("1", "1:1") else f"torchrun {sorted(flags.items())}"


def _what_peers_share(environment: Mapping[str, str]) -> str:
    master = environment.get("MASTER_ADDR", "localhost")
    on_one_node = master in ("localhost", "127.0.0.1", "::1") or (
        environment.get("LOCAL_WORLD_SIZE", "") == environment.get("WORLD_SIZE")
    )
    if not on_one_node:
        return f"master {master} {environment.get('MASTER_PORT')}"
    return _parent()


def process_key(pid: int) -> str:
    """Names a process among those of all hosts and times."""
    process = proc.read_process(pid)
    return f"{socket.gethostname()} {pid} {process and process.start_ticks}"


def is_under_launcher(environment: Mapping[str, str]) -> bool:
    launcher, pid = environment.get(LAUNCHER_PROCESS_VARIABLE), os.getppid()
    while launcher and (ancestor := proc.read_process(pid)):
        if process_key(pid) == launcher:
            return True
        pid = ancestor.parent
    return False


def _parent() -> str:
    return f"parent {process_key(os.getppid())}"
