"""The contract between the engine and a runner. `runners.backend` says how to add one."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.workload import NodeProfile, Resources, Workload
from trimtab_protos.trimtab.optimizer.v1 import Observations


@dataclass(frozen=True)
class Usage:
    """What one finished run used."""

    seconds: float = 0
    cpu_seconds: float = 0
    memory_peak_bytes: int = 0
    # False if the runner can tell only the time.
    is_metered: bool = True
    # What the run was given, if it ran as local processes.
    cores: Sequence[int] = ()
    gpus: Sequence[str] = ()
    port: int = 0
    server_reused: bool = False
    # What the probe measured and saw, if it ran at the caller.
    metrics: Mapping[str, float] = field(default_factory=dict)
    observations: Observations | None = None


@dataclass(frozen=True)
class ContainerUse:
    """Where one container runs, and what it has used so far. None means not measured."""

    # Unique within the workload.
    name: str
    host: str = ""
    # The container's id in Docker.
    runtime_id: str = ""
    cpu_seconds: float | None = None
    # What it holds at present, which is not its peak.
    memory_bytes: int | None = None
    # Its processes, if they are on this machine. Their GPUs are found by these.
    pids: Collection[int] = ()
    requested: Resources = field(default_factory=Resources)


class TrialFailedError(Exception):
    """`reason` is a `Reason`, or the word with which Kubernetes failed a pod."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LeaseLostError(Exception):
    """Another replica drives the experiment now, or it was deleted."""


class Observer(Protocol):
    """How a runner reports a run's progress: `placed`, `running`, and the rest at any time."""

    def placed(self) -> None:
        """The wait for room is over."""

    async def running(self) -> None:
        """The service is ready. `main` starts, or starts again, when this returns."""

    def output(self, source: str, lines: bytes, *, from_main: bool) -> None:
        """Log these whole lines. `source` is empty if the workload has one container."""

    def read_from(self, pod: str) -> None:
        """The result is this pod's: forget the output so far, but keep what was saved by RPC.

        For a `main` that an earlier service started, this takes the place of `running`.
        """

    def read(self, lines: bytes) -> None:
        """Read lines of `main` for the result only, since they are in the log already."""

    def using(self, use: ContainerUse) -> None:
        """Report a container's use, as often as convenient, for `trimtab top` and attribution."""

    def note(self, text: str) -> None:
        """Record something that bears on the figures, such as a limit that is not enforced."""

    def left_files(self, folder: str) -> None:
        """The run is over, and its files are kept in `folder`."""

    def is_leaving(self) -> bool:
        """Whether the run is being cut off here only so that another service can take it up."""


class Runner(Protocol):
    """Runs workloads. Many runs may be under way at once, but never two of one trial.

    A runner may let a run outlive the service. It then holds the run until the engine releases
    it, which happens only once the outcome is stored, so no run is lost and none is repeated.
    """

    def check(self, workload: Workload) -> None:
        """Raise `InvalidInputError` if the workload could never run here."""

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        """Wait for room, and run the workload. Raises `TrialFailedError` with the cause.

        If the service dies or leaves meanwhile, the next one calls this again. A held run of the
        same `run_number` is then taken up, and any other run of the trial is replaced.
        """

    async def release(self, experiment_uid: str, trial: str) -> None:
        """End whatever `run` has left of the trial, and return when nothing of it is running."""

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        """Release the experiment's other trials. Returns the `run_number` of those still held.

        It is the first call under each lease of the experiment, and `epoch` counts the leases.
        """

    async def forget(self, experiment_uid: str) -> None:
        """Remove whatever is kept of a deleted experiment."""


class NodeTuner:
    """Gives a job's nodes a profile of kernel settings. Only the subclass for a cluster can."""

    def check(self, profile: NodeProfile) -> None:
        """Raise `InvalidInputError` if this profile could never be applied here."""
        raise InvalidInputError(
            f"spec.iterationSpec.nodeSelection: the profile {profile.name[:60]!r} would change "
            "this machine's kernel settings, which only the Kubernetes runner does; remove "
            "nodeSelection, or list only `default`"
        )

    @asynccontextmanager
    async def applied(self, profile: NodeProfile) -> AsyncIterator[None]:
        """Enter once the selected nodes have the profile, and restore them however the block ends.

        Raises `TrialFailedError` if it does not take effect, so that no job runs without it. Two
        benchmarks may ask at once, and then one must wait if they share a node. If the job may
        outlive the service, so must its profile: the runner restores the nodes on release.
        """
        self.check(profile)
        yield
