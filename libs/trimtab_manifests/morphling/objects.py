"""A trial as Morphling's objects: the Trial, and its Deployment, Service and client Job."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from typing import Any

from trimtab_experiments.spec import spec_of
from trimtab_experiments.workload import Pod, Workload
from trimtab_manifests.morphling.manifest import TRIAL, TRIAL_FIELDS, experiment_part
from trimtab_manifests.morphling.parameters import (
    ARGS,
    ENV,
    RESOURCE,
    point_as_plain,
    variable_name,
)
from trimtab_manifests.reading import pods
from trimtab_manifests.reading.fields import Field
from trimtab_manifests.reading.owners import reference_to, with_uid
from trimtab_protos.trimtab.optimizer.v1 import Experiment
from trimtab_search.space import Values

Object = dict[str, Any]

_DEFAULT_PORT = 8500
_DEFAULT_PROGRESS_SECONDS = 600
RESULT_VARIABLES = {"DBNamespace": "morphling-system", "DBPort": "6799"}


def trial_object(experiment: Experiment, trial: str, values: Values) -> Object:
    spec = spec_of(experiment)
    document: Object = json.loads(spec.manifest)
    if experiment.kind == TRIAL:
        return with_uid(document, experiment.uid)
    owner, part = document["metadata"], experiment_part(document)
    return {
        "apiVersion": document["apiVersion"],
        "kind": TRIAL,
        "metadata": {
            **owner,
            "name": trial.partition("/")[2],
            "labels": {**owner.get("labels", {}), "experiment": owner["name"]},
            "ownerReferences": [reference_to(with_uid(document, experiment.uid))],
        },
        "spec": {
            "samplingResult": point_as_plain(spec.parameters, values),
            **{key: part[key] for key in TRIAL_FIELDS if key in part},
        },
    }


def workload_of(experiment: Experiment, name: str, values: Values) -> Workload:
    trial = trial_object(experiment, name, values)
    template = trial["spec"]["servicePodTemplate"]["template"]
    port = pods.declared_port(Field(template["spec"])) or _DEFAULT_PORT
    deployment, job = _deployment(trial), _client_job(trial, port)
    facts = {f"metadata.{key}": trial["metadata"][key] for key in ("name", "namespace")}
    service = pods.read_pod(Field(deployment)["spec"]["template"]["spec"], facts)
    return Workload(
        trial=name,
        experiment_uid=experiment.uid,
        main=pods.read_job(Field(job)["spec"], facts),
        service=_with_tuned_arguments_apart(service, len(_assigned(trial, ARGS))),
        service_port=port,
        ready_seconds=deployment["spec"]["progressDeadlineSeconds"],
        objects=[_service(trial, deployment, port), deployment, job],
        owner=trial,
    )


def _deployment(trial: Object) -> Object:
    template = deepcopy(trial["spec"]["servicePodTemplate"])
    metadata = _metadata(trial, "deployment", template)
    selector = {**_labels(trial), "deployment": metadata["name"]}
    pod = template["template"]
    own = pod.get("metadata", {})
    pod["metadata"] = {**own, "labels": {**metadata["labels"], **own.get("labels", {}), **selector}}
    for container in pod["spec"]["containers"]:
        _append(container, "args", [_literal(value) for _, value in _assigned(trial, ARGS)])
        _append(
            container, "env", [_variable(variable_name(n), v) for n, v in _assigned(trial, ENV)]
        )
        for name, value in _assigned(trial, RESOURCE):
            for part in ("requests", "limits"):
                container.setdefault("resources", {}).setdefault(part, {})[name] = value
    deadline = trial["spec"].get("serviceProgressDeadline", _DEFAULT_PROGRESS_SECONDS)
    spec = {
        "replicas": 1,
        "progressDeadlineSeconds": deadline,
        "selector": {"matchLabels": selector},
        "template": pod,
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _service(trial: Object, deployment: Object, port: int) -> Object:
    owner = trial["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": f"{owner['name']}-service", "namespace": owner["namespace"]},
        "spec": {
            "type": "ClusterIP",
            "selector": deployment["spec"]["selector"]["matchLabels"],
            "ports": [{"name": "profile-service", "port": port, "targetPort": port}],
        },
    }


def _client_job(trial: Object, port: int) -> Object:
    template, owner = deepcopy(trial["spec"]["clientTemplate"]), trial["metadata"]
    spec = {"backoffLimit": 0, **template["spec"]}
    spec["template"]["spec"].setdefault("restartPolicy", "Never")
    variables = {
        "RequestTemplate": trial["spec"].get("requestTemplate", ""),
        "ServiceName": f"{owner['name']}-service:{port}",
        "TrialName": owner["name"],
        "Namespace": owner["namespace"],
        **RESULT_VARIABLES,
    }
    for each in trial["spec"]["samplingResult"]:
        variables[re.sub(r"\W", "_", variable_name(each["name"]))] = each["value"]
    for container in spec["template"]["spec"]["containers"]:
        _append(container, "env", [_variable(name, value) for name, value in variables.items()])
    metadata = _metadata(trial, "client-job", template)
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _metadata(trial: Object, suffix: str, template: Object) -> Object:
    owner, own = trial["metadata"], template.get("metadata", {})
    return {
        "name": f"{owner['name']}-{suffix}",
        "namespace": owner["namespace"],
        "labels": {**own.get("labels", {}), **_labels(trial)},
        "annotations": {**own.get("annotations", {}), **owner.get("annotations", {})},
    }


def _labels(trial: Object) -> dict[str, str]:
    return {**trial["metadata"].get("labels", {}), "trial": trial["metadata"]["name"]}


def _assigned(trial: Object, category: str) -> list[tuple[str, str]]:
    point = trial["spec"]["samplingResult"]
    return [(each["name"], each["value"]) for each in point if each["category"] == category]


def _append(container: Object, key: str, items: list[Any]) -> None:
    if items:
        container[key] = [*container.get(key, ()), *items]


def _variable(name: str, value: str) -> dict[str, str]:
    return {"name": name, "value": _literal(value)}


def _literal(value: str) -> str:
    """Escapes what Kubernetes would otherwise expand."""
    return value.replace("$", "$$")


def _with_tuned_arguments_apart(pod: Pod, count: int) -> Pod:
    if not count:
        return pod
    containers = [
        replace(each, arguments=each.arguments[:-count], tuned_arguments=each.arguments[-count:])
        for each in pod.containers
    ]
    return replace(pod, containers=containers)
