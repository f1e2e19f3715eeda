"""What one run of a trial is made of, whichever runner it is given to."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trimtab_core.errors import InvalidInputError
from trimtab_protos.trimtab.optimizer.v1 import Caller, RunOrder

# `${port}` is a shell's own syntax, and reads the variable.
PORT_PLACEHOLDER = re.compile(r"(?<!\$)\{port\}")


@dataclass(frozen=True)
class Resources:
    """What a container asks for. 0 means not stated."""

    cores: float = 0
    # The memory that is set aside for the container.
    memory_bytes: int = 0
    # The container is killed when it uses more.
    memory_limit_bytes: int = 0
    # None leaves a local process whichever GPUs its caller sees.
    gpus: int | None = None
    # The container is throttled to this many cores, where the runner can do that.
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
    # Without an image, the container is a plain command, in which `$(NAME)` means nothing.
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
    # These run one after another, before `containers`.
    init_containers: Sequence[Container] = ()
    # How often the pod is started again after a failure.
    retries: int = 0


@dataclass(frozen=True)
class Server:
    """A plain command that `main` loads. A runner puts a free port in place of `{port}` in both."""

    container: Container
    # "tcp", an HTTP path, or empty to go by what /health says.
    ready: str = ""
    # "http" or "https" if the client is known to speak that, and else empty.
    scheme: str = ""
    # Whether it may go on to serve the experiment's next run that asks for the same server.
    is_reusable: bool = True


@dataclass(frozen=True)
class NodeProfile:
    """Machine settings that a workload's nodes must have while it runs."""

    name: str
    # A label selector. An empty one selects every node.
    selector: Mapping[str, Any]
    # The Tuned object that defines the profile, unless the cluster has it already.
    tuned: Mapping[str, Any] | None = None
    # The namespace and the uid of the benchmark that asks for the profile.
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
    # In place of `service`, for `tune --serve`. Only the local runner takes one.
    server: Server | None = None
    ready_seconds: float = 600
    # The workload as Kubernetes objects, if it comes from a manifest.
    objects: Sequence[Mapping[str, Any]] = ()
    # The resource that owns `objects`. If it has no uid, it has yet to be created.
    owner: Mapping[str, Any] = field(default_factory=dict)
    # For a benchmark's job: how to tell when the last of `objects` is done, and by which pods.
    adaptor: str = ""
    # Which run of the trial this is, from 0. Warm-ups count up to -1.
    run_number: int = 0
    # How many trials may run at once, and so divide the cores that none has asked for.
    parallel: int = 1
    oversubscribe: bool = False
    # For local processes: whose directory and environment to use, and a command for each image.
    caller: Caller = field(default_factory=Caller)
    images: Mapping[str, str] = field(default_factory=dict)
    # A time limit in place of the experiment's. The engine enforces it.
    timeout_seconds: float = 0
    profile: NodeProfile | None = None
    # For a run at the caller, who has the command: all that it is told.
    order: RunOrder | None = None


def on_port(container: Container, port: int) -> Container:
    words = [PORT_PLACEHOLDER.sub(str(port), word) for word in container.command]
    return replace(container, command=words)


def split_command(text: str, field: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InvalidInputError(f"{field}: {text[:200]!r} is not a command: {error}") from None
    if not words:
        raise InvalidInputError(f"{field}: the command is empty")
    return words
