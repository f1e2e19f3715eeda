"""Turns a container into what the engine is asked to create."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab_experiments.workload import Resources, Workload
from trimtab_optimizer.runners.machine.launches import expand
from trimtab_optimizer.runners.machine.sequence import Part

EXPERIMENT_LABEL = "trimtab.experiment-uid"
TRIAL_LABEL = "trimtab.trial"
RUN_LABEL = "trimtab.run"

_CPU_PERIOD_MICROSECONDS = 100_000
_MIN_QUOTA_MICROSECONDS = 1000
_SHARES_PER_CORE = 1024
_MIN_SHARES = 2


def container_name(workload: Workload, part: Part) -> str:
    """The name is the same after a restart, which is how a running container is found again."""
    run = f"{workload.experiment_uid}/{workload.trial}/{workload.run_number}"
    unique = hashlib.sha256(run.encode()).hexdigest()
    readable = re.sub(r"[^A-Za-z0-9]", "-", workload.trial.partition("/")[2])[-60:]
    return f"trimtab-{readable}-{unique[:8]}-{part.key}"


def trial_labels(experiment_uid: str, trial: str) -> dict[str, str]:
    """The uid is a label too, since installations that share an engine may use the same names."""
    return {EXPERIMENT_LABEL: experiment_uid, TRIAL_LABEL: trial}


def labels_of(workload: Workload) -> dict[str, str]:
    run = {RUN_LABEL: str(workload.run_number)}
    return trial_labels(workload.experiment_uid, workload.trial) | run


def environment_of(part: Part, given: Mapping[str, str]) -> dict[str, str]:
    """A container gets none of its caller's variables, and none of the service's."""
    environment: dict[str, str] = {}
    for name, value in part.container.variables:
        environment[name] = expand(value, {**environment, **given})
    # Trials are many and short, and each would otherwise be registered as a job.
    return {"PYTHONUNBUFFERED": "1", **environment, **given, "TRIMTAB_DISABLED": "1"}


def config_of(
    part: Part,
    environment: Mapping[str, str],
    *,
    labels: Mapping[str, str],
    network_mode: str,
    gpus: Sequence[str],
) -> dict[str, Any]:
    """As in Kubernetes, a command replaces the image's entry point and its default arguments."""
    container = part.container
    arguments = [*container.arguments, *container.tuned_arguments]
    return {
        "Image": container.image,
        "Entrypoint": [expand(word, environment) for word in container.command] or None,
        "Cmd": [expand(word, environment) for word in arguments] or None,
        "Env": [f"{name}={value}" for name, value in environment.items()],
        "Labels": dict(labels),
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "NetworkMode": network_mode,
            "SecurityOpt": ["no-new-privileges:true"],
            # The output is read back from this log, so the engine's default may not do.
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "256m"}},
            "DeviceRequests": [{"DeviceIDs": list(gpus), "Capabilities": [["gpu"]]}]
            if gpus
            else [],
            **_limits(container.resources),
        },
    }


def _limits(resources: Resources) -> dict[str, int]:
    limits = {}
    if resources.cores:
        limits["CpuShares"] = max(_MIN_SHARES, round(resources.cores * _SHARES_PER_CORE))
    if resources.cores_limit:
        # Unlike NanoCpus, a quota may exceed the machine's cores.
        quota = round(resources.cores_limit * _CPU_PERIOD_MICROSECONDS)
        limits["CpuPeriod"] = _CPU_PERIOD_MICROSECONDS
        limits["CpuQuota"] = max(_MIN_QUOTA_MICROSECONDS, quota)
    if resources.memory_limit_bytes:
        # MemorySwap counts memory and swap together, so equal limits allow no swap.
        limits["Memory"] = limits["MemorySwap"] = resources.memory_limit_bytes
    return limits
