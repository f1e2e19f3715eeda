"""A workload's objects as they are sent to the cluster."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.workload import Workload
from trimtab_manifests.cpe.jobs import JOB_VARIABLES, is_plain_job
from trimtab_manifests.reading.owners import reference_to

Object = dict[str, Any]

# The collector attributes a pod's usage to the trial that this names.
TRIAL_ANNOTATION = "trimtab/trial"
# Tells the objects of one run from those of another that has the same names.
RUN_ANNOTATION = "trimtab/run"

_LONGEST_NAME = 63
_SERVICE_NAME = re.compile(r"[a-z][a-z0-9-]*")
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_GRACE_SECONDS = 5


def check_workload(workload: Workload, job_kinds: Sequence[str]) -> None:
    if not workload.objects:
        raise InvalidInputError(
            "command: in a cluster every trial needs an image; describe it in a "
            "ProfilingExperiment or a Benchmark, and apply that"
        )
    if workload.images:
        raise InvalidInputError("images: a cluster runs the images themselves; leave out --image")
    name = max((each["metadata"]["name"] for each in workload.objects), key=len)
    if (excess := len(name) - _LONGEST_NAME) > 0:
        raise InvalidInputError(
            f"metadata.name: Kubernetes would refuse {name}; shorten it by {excess} characters"
        )
    if not (_SERVICE_NAME if workload.service else _NAME).fullmatch(name):
        raise InvalidInputError(
            f"metadata.name: Kubernetes would refuse {name}; start with a letter, and use "
            "lower-case letters, digits and -"
        )
    job = workload.objects[-1]
    group = job["apiVersion"].rpartition("/")[0]
    if workload.adaptor and not {f"{job['kind']}.{group}", f"*.{group}"} & set(job_kinds):
        raise InvalidInputError(
            f"spec.benchmarkOperator: its jobs are {job['kind'][:60]}.{group[:100]}, which an "
            "administrator has to add to TRIMTAB_JOB_KINDS"
        )


def run_of(found: Mapping[str, Any]) -> str:
    """The mark of the run that made this object. Empty if no run did."""
    return str(found["metadata"].get("annotations", {}).get(RUN_ANNOTATION, ""))


def objects_for(
    workload: Workload, owner: Mapping[str, Any], run: str, results: Mapping[str, str]
) -> list[Object]:
    """`results` has the variables that tell a client where to save its result."""
    objects = [deepcopy(dict(each)) for each in workload.objects]
    for each in objects:
        each["metadata"]["ownerReferences"] = [reference_to(owner)]
        _annotate(each, {TRIAL_ANNOTATION: workload.trial, RUN_ANNOTATION: run})
        if workload.service and each["kind"] == "Deployment":
            _complete_service(each["spec"]["template"], workload)
        elif is_plain_job(each["apiVersion"], each["kind"]):
            _complete_job(each["spec"], workload, results)
    return objects


def _complete_service(template: Object, workload: Workload) -> None:
    _annotate(template, {TRIAL_ANNOTATION: workload.trial})
    template["spec"].setdefault("terminationGracePeriodSeconds", _GRACE_SECONDS)
    containers = template["spec"]["containers"]
    if not any("readinessProbe" in container for container in containers):
        # Otherwise the pod would be ready as soon as it has started.
        probe = {"tcpSocket": {"port": workload.service_port}, "periodSeconds": 1}
        containers[0]["readinessProbe"] = probe


def _complete_job(spec: Object, workload: Workload, results: Mapping[str, str]) -> None:
    _annotate(spec["template"], {TRIAL_ANNOTATION: workload.trial})
    spec.setdefault("backoffLimit", 0)
    # The TTL would take the pods away before their output has been read.
    spec.pop("ttlSecondsAfterFinished", None)
    pod = spec["template"]["spec"]
    pod.setdefault("restartPolicy", "Never")
    if workload.service:
        for variable in (each for container in pod["containers"] for each in container["env"]):
            if variable["name"] in results and "value" in variable:
                variable["value"] = results[variable["name"]]
        return
    # Our variables come first, so that the manifest's can refer to them or override them.
    ours = workload.main.containers[0].variables[: len(JOB_VARIABLES)]
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        added = [{"name": name, "value": value} for name, value in ours]
        container["env"] = [*added, *container.get("env", ())]


def _annotate(target: Object, annotations: Mapping[str, str]) -> None:
    target.setdefault("metadata", {}).setdefault("annotations", {}).update(annotations)
