"""Where a training process belongs: its job, run and rank."""

import os
import socket
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from trimtab._shared import identity
from trimtab._shared.identity import MAX_RANK
from trimtab._shared.names import full_name, split_labels
from trimtab._shared.reporter import recordable_command
from trimtab.errors import InvalidInputError
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member


@dataclass(frozen=True)
class Placement:
    job: str
    run_id: str
    rank: int
    world_size: int
    # With no launcher above it, the rank measures itself and its end ends the run.
    is_owner: bool

    def join_request(self) -> JoinRequest:
        member = Member(
            id=str(uuid.uuid4()),
            rank=self.rank,
            owner=self.is_owner,
            role=os.environ.get(identity.ROLE_VARIABLE, ""),
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        return JoinRequest(
            job=self.job,
            run_id=self.run_id,
            member=member,
            command=recordable_command(sys.orig_argv),
            restarts=identity.find_restarts(os.environ),
            labels=split_labels(
                os.environ.get(identity.LABELS_VARIABLE, ""), identity.LABELS_VARIABLE
            ),
        )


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
    job = full_name(name, identity.JOB_VARIABLE)
    torch_rank, torch_world_size = _from_torch()
    if rank is None:
        rank = _first(identity.find_number(environment, "RANK"), torch_rank)
    if world_size is None:
        world_size = _first(identity.find_number(environment, "WORLD_SIZE"), torch_world_size)
    if rank is None:
        rank = identity.find_number(environment, "SLURM_PROCID")
    if world_size is None:
        world_size = identity.find_number(environment, "SLURM_STEP_NUM_TASKS")
    has_peers = (rank is not None and world_size is None) or (world_size or 1) > 1
    run_id = identity.find_run_id(job, environment, has_peers=has_peers)
    return Placement(job, run_id, rank or 0, world_size or 1, is_owner=not is_launched)


def _first(*candidates: int | None) -> int | None:
    return next((each for each in candidates if each is not None), None)


def _from_torch() -> tuple[int | None, int | None]:
    """A program that spawns its own workers tells PyTorch their ranks, and not the environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None, None


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and not name.startswith("-") else "python"
