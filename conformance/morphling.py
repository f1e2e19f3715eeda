"""Morphling's manifests: each expands as expected, and runs unchanged on the local runner."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.optimizer.tuning.morphling.stand_ins import CLIENT, SERVICE, facts_of
from tests.support.stack import Stack
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.morphling.manifest import experiment_part
from trimtab_manifests.morphling.objects import workload_of
from trimtab_manifests.morphling.parameters import variable_name
from trimtab_protos.trimtab.optimizer.v1 import Experiment
from trimtab_search.space import Space

Expected = dict[str, Any]


def cases(folder: Path) -> Iterator[Case]:
    root = folder / "manifests" / "morphling"
    listing = root / "expected.json"
    files = sorted(f for f in root.rglob("*") if f.suffix in (".yaml", ".yml", ".json"))
    files = [file for file in files if file != listing]
    if not files:
        return
    expectations = json.loads(listing.read_bytes()) if listing.exists() else {}
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack:
        for file in files:
            name = str(file.relative_to(root))
            expected = expectations.get(name, {})
            yield Case(f"{name} expands", partial(_check_expansion, stack, file, expected))
            yield Case(f"{name} runs", partial(_check_run, stack, file, expected))


def _check_expansion(stack: Stack, file: Path, expected: Expected) -> None:
    plan = stack.json("plan", "-f", file)[0]
    manifest = Bundle.read(file.read_bytes()).experiments[0]
    point = plan["runs"][0]["values"]
    experiment = Experiment(name=manifest.name, kind=manifest.kind, spec=manifest.spec)
    service, deployment, job = workload_of(experiment, manifest.name, point).objects
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    variables = {each["name"]: each.get("value") for each in container.get("env", ())}
    resources = container.get("resources", {})
    found = {
        "api_version": json.loads(manifest.spec.manifest)["apiVersion"],
        "kind": plan["kind"],
        "algorithm": plan["algorithm"],
        "values": {each["name"]: each["choices"] for each in plan["parameters"]},
        "grid_points": plan["space_size"],
        "trials": plan["count"],
        "grid_order": [run["values"] for run in plan["runs"]],
        "deployment": deployment["metadata"]["name"],
        "service": service["metadata"]["name"],
        "client_job": job["metadata"]["name"],
        "service_env": {name: variables.get(name) for name in expected.get("service_env", ())},
        "service_resources": {
            name: resources["limits"][name]
            for name in expected.get("service_resources", ())
            if resources["requests"][name] == resources["limits"][name]
        },
    }
    for key in expected.keys() - {"source"}:
        _expect(key, found[key], expected[key])


def _check_run(stack: Stack, file: Path, expected: Expected) -> None:
    manifests = Bundle.read(file.read_bytes()).experiments
    flags = []
    for manifest in manifests:
        part = experiment_part(json.loads(manifest.spec.manifest))
        client = f"env METRIC={manifest.spec.objectives[0].metric} {CLIENT}"
        for pod, command in (
            (part["servicePodTemplate"]["template"]["spec"], SERVICE),
            (part["clientTemplate"]["spec"]["template"]["spec"], client),
        ):
            main, *sidecars = pod["containers"]
            idle = "sh -c 'sleep 600'" if command == SERVICE else "true"
            flags += [f"{each['image']}=true" for each in pod.get("initContainers", ())]
            flags += [f"{each['image']}={idle}" for each in sidecars]
            flags.append(f"{main['image']}={command}")
    images = {flag.partition("=")[0]: f"--image={flag}" for flag in flags}
    try:
        stack.cli("apply", "-f", file, "--oversubscribe", "--wait", *images.values())
        for manifest in manifests:
            _check_trials(stack, manifest.name, expected if manifest is manifests[0] else {})
    finally:
        for manifest in manifests:
            stack.cli("delete", "experiment", manifest.name, status=None)


def _check_trials(stack: Stack, name: str, expected: Expected) -> None:
    with stack.client() as client:
        experiment = client.experiment(name)
        trials, spec = experiment.trials, experiment.spec
        count = expected.get("trials", min(spec.max_trials, Space(spec.parameters).size))
        _expect("states", [trial.state for trial in trials], ["succeeded"] * count)
        _expect("configurations", len({tuple(trial.values.items()) for trial in trials}), count)
        if "grid_order" in expected:
            _expect("order", [trial.values for trial in trials], expected["grid_order"])
        for trial in trials:
            facts = facts_of(client, trial)
            for parameter in spec.parameters:
                value = trial.values[parameter.name]
                if parameter.category == "env":
                    variable = variable_name(parameter.name)
                    _expect(variable, facts["service"]["env"].get(variable), value)
                elif parameter.category == "args":
                    _expect(f"{value} among the arguments", value in facts["service"]["args"], True)
    objective = spec.objectives[0]
    results = [trial.metrics[objective.metric] for trial in trials]
    best = (max if objective.maximize else min)(results)
    _expect("best", experiment.best.name, trials[results.index(best)].name)


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected}, found {found}")
