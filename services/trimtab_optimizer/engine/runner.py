"""What a runner is given, and what it must do with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from trimtab_protos.trimtab.optimizer.v1 import Caller


@dataclass(frozen=True)
class Resources:
    """0 means not stated."""

    cores: float = 0
    # Set aside for the container.
    memory_bytes: int = 0
    # Past this it is killed.
    memory_limit_bytes: int = 0
    # None leaves a local process whichever GPUs its caller sees.
    gpus: int | None = None
    # Past this it is throttled, where a runner can do that.
    cores_limit: float = 0


@dataclass(frozen=True)
class Probe:
    """A service is ready once its port is open, and this path answers or this command succeeds."""

    http_path: str = ""
    http_headers: Mapping[str, str] = field(default_factory=dict)
    https: bool = False
    command: Sequence[str] = ()


@dataclass(frozen=True)
class Container:
    name: str
    # Empty for the image's entry point.
    command: Sequence[str] = ()
    arguments: Sequence[str] = ()
    # What the trial's configuration appends to `arguments`.
    tuned_arguments: Sequence[str] = ()
    # Without one, the container is a plain command, in which `$(NAME)` means nothing.
    image: str = ""
    # In order: a later one overrides, and may refer to an earlier one as `$(NAME)`.
    variables: Sequence[tuple[str, str]] = ()
    resources: Resources = Resources()
    probe: Probe = Probe()
    # What it asks for that only a cluster can give, such as "volume model-cache".
    cluster_only: Sequence[str] = ()


@dataclass(frozen=True)
class Pod:
    containers: Sequence[Container]
    # Run one after another, before the others.
    init_containers: Sequence[Container] = ()
    # How often it is started again after a failure.
    retries: int = 0


@dataclass(frozen=True)
class NodeProfile:
    """Machine settings that a workload's nodes must have while it runs."""

    name: str
    # A label selector. An empty one selects every node.
    selector: Mapping[str, Any]
    # The Tuned object that defines the profile, unless the cluster has it already.
    tuned: Mapping[str, Any] | None = None
    # Of the benchmark that asks for it.
    namespace: str = ""
    experiment_uid: str = ""


@dataclass(frozen=True)
class Workload:
    """One run of a trial: `main` runs to its end, beside `service` if there is one."""

    # NAMESPACE/NAME
    trial: str
    experiment_uid: str
    # Has no container if only the operator of `objects` knows what to run.
    main: Pod
    service: Pod | None = None
    service_port: int = 0
    ready_seconds: float = 600
    # The same as Kubernetes objects, if a manifest describes it.
    objects: Sequence[Mapping[str, Any]] = ()
    # The resource that owns those. One without a uid has yet to be made.
    owner: Mapping[str, Any] = field(default_factory=dict)
    # For a benchmark's job: how to tell when the last of `objects` is done, and by which pods.
    adaptor: str = ""
    # Which run of the trial this is, from 0. Warm-ups count up to -1.
    run_number: int = 0
    # How many trials may run at once, and so divide the cores that none has asked for.
    parallel: int = 1
    oversubscribe: bool = False
    # For a runner of local processes.
    caller: Caller = field(default_factory=Caller)
    images: Mapping[str, str] = field(default_factory=dict)
    # A time limit in place of the experiment's. The engine enforces it.
    timeout_seconds: float = 0
    profile: NodeProfile | None = None


@dataclass(frozen=True)
class Usage:
    seconds: float = 0
    cpu_seconds: float = 0
    memory_peak_bytes: int = 0
    # False if the runner can tell only the time.
    is_metered: bool = True
    # What it was given, if it ran as local processes.
    cores: Sequence[int] = ()
    gpus: Sequence[str] = ()
    port: int = 0


@dataclass(frozen=True)
class ContainerUse:
    """Where one container runs, and what it has used so far. None means not measured."""

    # Unique within the workload.
    name: str
    host: str = ""
    # Docker's id.
    runtime_id: str = ""
    cpu_seconds: float | None = None
    # At present.
    memory_bytes: int | None = None
    # Its processes, if they are on this machine. Their GPUs are found by these.
    pids: Collection[int] = ()
    requested: Resources = Resources()


class TrialFailedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LeaseLostError(Exception):
    """Another replica drives the experiment now, or it was deleted."""


class Observer(Protocol):
    """Hears of a run's progress, in this order."""

    def placed(self) -> None:
        """The wait for room is over."""

    async def running(self) -> None:
        """The service is ready. `main` starts, or starts again, when this returns."""

    def output(self, source: str, lines: bytes, *, from_main: bool) -> None:
        """Whole lines, at any time. `source` is empty if the workload has one container."""

    def read_from(self, pod: str) -> None:
        """The result is this pod's: forget the output so far, but keep what was saved by RPC.

        For a `main` that an earlier service started, this takes the place of `running`.
        """

    def read(self, lines: bytes) -> None:
        """Lines of `main` that are in the log already."""

    def using(self, use: ContainerUse) -> None:
        """At any time and as often as is convenient, for `trimtab top` and attribution."""

    def note(self, text: str) -> None:
        """Something that bears on the figures, such as a limit that is not enforced."""

    def left_files(self, folder: str) -> None:
        """The run is over, and its files are kept there."""

    def is_leaving(self) -> bool:
        """Whether the run is being cut off here only so that another service can take it up."""


class Runner(Protocol):
    """Many runs may be under way at once, but never two of one trial."""

    def check(self, workload: Workload) -> None:
        """Raise `InvalidInputError` if this could never run here."""

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        """Wait for room, and run the workload. Raises `TrialFailedError` with the cause.

        What is still running when it ends is the `Custodian`'s to end. If the service dies or
        leaves instead, the next one calls this again.
        """

    async def forget(self, experiment_uid: str) -> None:
        """Remove whatever is kept of a deleted experiment."""


class Custodian(Protocol):
    """Holds a runner's work, so that it outlives the service.

    The runner takes up a run of the same number that it finds, and replaces any other. The
    engine releases a run only once its outcome is stored, so none is lost and none repeated.
    """

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        """Release the experiment's other trials. Returns the `run_number` of those still held.

        This comes first under each lease of the experiment, and `epoch` counts those.
        """

    async def release(self, experiment_uid: str, trial: str) -> None:
        """Return when nothing of the trial is running."""
