"""Reads a ProfilingExperiment, a Trial or an LLMServiceVersion into an experiment's spec."""

import json
from dataclasses import dataclass
from typing import Any

from trimtab_core.names import check_identifier, default_namespace
from trimtab_core.terms import parse_limit
from trimtab_core.units import parse_seconds
from trimtab_experiments.spec import completed, experiment_name
from trimtab_manifests.morphling import parameters
from trimtab_manifests.reading import pods
from trimtab_manifests.reading.fields import Field, read_labels
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Objective
from trimtab_search.algorithms import GRID

EXPERIMENT, TRIAL, LLM_VERSION = "ProfilingExperiment", "Trial", "LLMServiceVersion"
KINDS = (EXPERIMENT, TRIAL, LLM_VERSION)
API_VERSIONS = ("morphling.kubedl.io/v1alpha1", "tuning.kubedl.io/v1alpha1")
# What an experiment hands down to each of its trials.
TRIAL_FIELDS = (
    "objective",
    "requestTemplate",
    "clientTemplate",
    "servicePodTemplate",
    "serviceProgressDeadline",
)
_SEARCH_FIELDS = ("tunableParameters", "algorithm", "maxNumTrials", "parallelism")
_SEED_SETTINGS = ("seed", "random_state")
# Our additions, under `trimtab`, by their names in an ExperimentSpec.
_EXTENSIONS = {
    "objectives": "objectives",
    "limits": "limits",
    "goal": "goal",
    "baseline": "baseline",
    "repeats": "repeats",
    "warmups": "warmups",
    "confirmations": "confirmations",
    "early_stopping": "earlyStopping",
    "cold_start": "coldStart",
    "max_failures": "maxFailures",
    "trial_timeout_seconds": "trialTimeout",
    "timeout_seconds": "timeout",
}


@dataclass(frozen=True)
class Manifest:
    kind: str
    # NAMESPACE/NAME
    name: str
    spec: ExperimentSpec
    notes: list[str]


def experiment_part(document: dict[str, Any]) -> dict[str, Any]:
    """The spec that holds the templates, in a stored manifest of any kind."""
    part: dict[str, Any] = document["spec"]
    return part["associatedExperimentSpec"] if document["kind"] == LLM_VERSION else part


def with_extensions_of(stored: str, edited: str) -> str:
    """A stored manifest with the `trimtab` block of its edit, which holds two of the budgets."""
    document = json.loads(stored)
    experiment_part(document).pop("trimtab", None)
    if extensions := experiment_part(json.loads(edited)).get("trimtab"):
        experiment_part(document)["trimtab"] = extensions
    return json.dumps(document)


def read_manifest(root: Field) -> Manifest:
    kind = root["kind"].choice(KINDS)
    root.only("apiVersion", "kind", "metadata", "spec", "status")
    name, metadata = _read_metadata(root["metadata"].required())
    document = {"apiVersion": root["apiVersion"].choice(API_VERSIONS), "kind": kind}
    field, outer = root["spec"].required(), {}
    if kind == LLM_VERSION:
        texts = ("version", "modelName", "creationTime")
        field.only(*texts, "associatedExperimentSpec")
        outer = {key: field[key].required().text() for key in texts}
        field = field["associatedExperimentSpec"].required()
    spec, notes = ExperimentSpec(), list[str]()
    body: dict[str, Any]
    if kind == TRIAL:
        field.only("samplingResult", *TRIAL_FIELDS, "trimtab")
        spec.parameters, spec.algorithm = parameters.read_point(field["samplingResult"]), GRID
        body = {"samplingResult": parameters.point_as_plain(spec.parameters)}
    else:
        field.only(*_SEARCH_FIELDS, *TRIAL_FIELDS, "trimtab")
        body = _read_search(field, spec, notes)
    body |= _read_trial_fields(field, spec)
    if field["trimtab"]:
        _read_extensions(field["trimtab"], spec)
        body["trimtab"] = field["trimtab"].plain(as_text=True)
    body = {**outer, "associatedExperimentSpec": body} if outer else body
    spec.manifest = json.dumps({**document, "metadata": metadata, "spec": body})
    spec = completed(spec, _paths(field, kind))
    for parameter in spec.parameters:
        if parameter.category == parameters.RESOURCE and parameter.name in spec.baseline:
            path = field["trimtab"]["baseline"][parameter.name].path
            pods.resource_amount(parameter.name, spec.baseline[parameter.name], path)
    return Manifest(kind, name, spec, notes)


def _read_metadata(field: Field) -> tuple[str, dict[str, Any]]:
    metadata: dict[str, Any] = {
        "name": field["name"].required().text(),
        "namespace": field["namespace"].text() or default_namespace.get(),
    }
    for key, text in metadata.items():
        if "/" in check_identifier(text, field[key].path):
            field[key].refuse("must not hold /")
    name = experiment_name(f"{metadata['namespace']}/{metadata['name']}", field["name"].path)
    return name, metadata | read_labels(field)


def _read_search(field: Field, spec: ExperimentSpec, notes: list[str]) -> dict[str, Any]:
    spec.parameters = parameters.read_space(field["tunableParameters"])
    algorithm = field["algorithm"].only("algorithmName", "algorithmSettings")
    spec.algorithm = algorithm["algorithmName"].text().strip()
    for setting in algorithm["algorithmSettings"].items():
        name = setting.only("name", "value")["name"].required().text()
        if name in _SEED_SETTINGS:
            spec.seed = setting["value"].required().integer()
        else:
            notes.append(f"the algorithm setting {name[:60]} has no effect")
    spec.max_trials = field["maxNumTrials"].integer(1) or 0
    spec.parallel = field["parallelism"].integer(1) or 0
    body = {key: field[key].plain(as_text=True) for key in ("tunableParameters", "algorithm")}
    return {key: value for key, value in body.items() if value}


def _read_trial_fields(field: Field, spec: ExperimentSpec) -> dict[str, Any]:
    objective = _read_objective(field["objective"].required())
    spec.objectives = [objective]
    service = field["servicePodTemplate"].required().only("metadata", "template")
    pod = service["template"].required().only("metadata", "spec")
    pods.read_pod(pod["spec"].required())
    pods.declared_port(pod["spec"])
    client = field["clientTemplate"].required().only("metadata", "spec")
    pods.read_job(client["spec"].required())
    for template in (service, pod, client):
        read_labels(template["metadata"])
    body = {
        "objective": {
            "type": "maximize" if objective.maximize else "minimize",
            "objectiveMetricName": objective.metric,
        },
        "requestTemplate": field["requestTemplate"].text(),
        "clientTemplate": client.plain(),
        "servicePodTemplate": service.plain(),
        "serviceProgressDeadline": field["serviceProgressDeadline"].integer(1),
    }
    return {key: value for key, value in body.items() if value}


def _read_objective(field: Field) -> Objective:
    field.only("type", "objectiveMetricName")
    maximize = field["type"].choice(("maximize", "minimize")) == "maximize"
    return Objective(field["objectiveMetricName"].required().text().strip(), maximize)


def _read_extensions(field: Field, spec: ExperimentSpec) -> None:
    def seconds(duration: Field) -> float:
        return parse_seconds(duration.text()[:60], duration.path) if duration else 0

    field.only(*_EXTENSIONS.values())
    spec.objectives += [_read_objective(each) for each in field["objectives"].items()]
    spec.limits = [parse_limit(each.text(), each.path) for each in field["limits"].items()]
    spec.goal = field["goal"].number()
    spec.baseline = {name: value.text() for name, value in field["baseline"].entries()}
    spec.repeats = field["repeats"].integer(1) or 0
    spec.warmups = field["warmups"].integer() or 0
    spec.confirmations = field["confirmations"].integer()
    spec.early_stopping = field["earlyStopping"].truth()
    spec.cold_start = field["coldStart"].truth()
    spec.max_failures = field["maxFailures"].integer()
    spec.trial_timeout_seconds = seconds(field["trialTimeout"])
    spec.timeout_seconds = seconds(field["timeout"])


def _paths(field: Field, kind: str) -> dict[str, str]:
    """Where each of an ExperimentSpec's fields is in the manifest."""
    paths = {name: f"trimtab.{key}" for name, key in _EXTENSIONS.items()} | {
        "parameters": "samplingResult" if kind == TRIAL else "tunableParameters",
        "algorithm": "algorithm.algorithmName",
        "max_trials": "maxNumTrials",
        "parallel": "parallelism",
    }
    if not field["trimtab"]["objectives"]:
        paths["objectives"] = "objective.objectiveMetricName"
    return {name: f"{field.path}.{path}" for name, path in paths.items()}
