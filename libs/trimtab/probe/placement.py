"""Where a training process belongs: its job, run and rank."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trimtab_core import identity
from trimtab_core.access.token_text import own_namespace
from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import MAX_RANK
from trimtab_core.names import full_name, split_labels

_TORCH = ("RANK", "WORLD_SIZE")
_MPI = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Placement:
    job: str
    run_id: str
    rank: int = 0
    world_size: int = 1
    # With no launcher above it, the rank measures itself and its end ends the run.
    is_owner: bool = False
    role: str = ""
    restarts: int = 0
    # See the field of this name in the message JoinRequest.
    rendezvous: str = ""
    labels: tuple[str, ...] = ()


def check_arguments(name: str | None, rank: int | None, world_size: int | None) -> None:
    if name is not None:
        full_name(name, "name")
    for field, value in (("rank", rank), ("world_size", world_size)):
        if value is not None and not (isinstance(value, int) and 0 <= value <= MAX_RANK):
            raise InvalidInputError(f"{field}: {value!r} must be an int from 0 to {MAX_RANK}")


def find_placement(name: str | None, rank: int | None, world_size: int | None) -> Placement:
    environment = os.environ
    is_launched = bool(environment.get(identity.LAUNCHER_VARIABLE))
    if is_launched or name is None:
        name = environment.get(identity.JOB_VARIABLE) or name or _script_name()
    job = full_name(name if "/" in name else f"{own_namespace()}/{name}", identity.JOB_VARIABLE)
    found_rank, found_size = rank_from_framework() or rank_from_variables(environment)
    rank = found_rank if rank is None else rank
    world_size = found_size if world_size is None else world_size
    has_peers = (rank is not None and world_size is None) or (world_size or 1) > 1
    is_elastic = "TORCHELASTIC_RUN_ID" in environment
    labels = environment.get(identity.LABELS_VARIABLE, "")
    role = environment.get(identity.ROLE_VARIABLE, "")
    return Placement(
        job,
        identity.find_run_id(job, environment, has_peers=has_peers, part=f"{role} {rank}"),
        rank or 0,
        world_size or 1,
        is_owner=not is_launched,
        role=role,
        restarts=identity.find_restarts(environment),
        rendezvous=environment.get("WORLD_SIZE", "") if is_elastic else "",
        labels=tuple(split_labels(labels, identity.LABELS_VARIABLE)),
    )


def rank_from_framework() -> tuple[int, int] | None:
    """The framework's rank and size. RANK may number the nodes, or be a spawning parent's."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None


def rank_from_variables(environment: Mapping[str, str]) -> tuple[int | None, int | None]:
    # Where mpirun starts one torchrun on each node, it is MPI that numbers the nodes.
    is_under_torchrun = "TORCHELASTIC_RUN_ID" in environment
    sources = (_TORCH, *_MPI, _SLURM) if is_under_torchrun else (*_MPI, _TORCH, _SLURM)
    for rank_variable, size_variable in sources:
        if (rank := identity.find_number(environment, rank_variable)) is not None:
            return rank, identity.find_number(environment, size_variable)
    return None, identity.find_number(environment, _TORCH[1])


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and not name.startswith("-") else "python"
