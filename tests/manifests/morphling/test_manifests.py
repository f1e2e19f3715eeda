import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.manifests.morphling.manifests import (
    CLIENT,
    EXPERIMENT,
    PARAMETER,
    SERVER,
    changed,
    dumped,
    group,
)
from trimtab.errors import InvalidInputError
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.morphling.objects import workload_of
from trimtab_protos.trimtab.optimizer.v1 import Experiment

SPACE = f"{PARAMETER}.feasibleSpace"
DOUBLE = {f"{PARAMETER}.parameterType": "double"}
VARIANTS = {
    "CRLF": EXPERIMENT.replace("\n", "\r\n").encode(),
    "BOM": EXPERIMENT.encode("utf-8-sig"),
    "UTF-16": EXPERIMENT.encode("utf-16"),
    "empty documents": f"---\n# é\n---\n{EXPERIMENT}---\n".encode(),
    "JSON with tabs": json.dumps(changed(), indent="\t").encode(),
    "a list": dumped({"kind": "List", "items": [changed()]}),
    "unquoted numbers": EXPERIMENT.replace('"', "").encode(),
    "quoted numbers": EXPERIMENT.replace(": 4", ': "4"').encode(),
    "capitals": EXPERIMENT.replace("maximize", "Maximize").replace(": grid", ": Grid").encode(),
    "a status": dumped(changed({"status": {"trialsTotal": 3}, "metadata.uid": "x"})),
    "a merge": EXPERIMENT.replace("{type: maximize,", "{<<: {type: maximize},").encode(),
}


def expand(file):
    return Bundle.read(file).expand()


def workload(file, values):
    (manifest,) = Bundle.read(file).experiments
    experiment = Experiment(name=manifest.name, kind=manifest.kind, spec=manifest.spec)
    return workload_of(experiment, "default/t", values)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_ordinary_file_gives_the_same_as_a_clean_one(variant):
    clean, point = EXPERIMENT.encode(), {"batch.size": "2"}
    assert expand(VARIANTS[variant]) == expand(clean)
    assert workload(VARIANTS[variant], point) == workload(clean, point)


def test_the_grid_is_in_morphlings_order():
    groups = [group("resource", "cpu", "2", "16"), group("env", "Z", "b", "B")]
    (plan,) = expand(dumped(changed({"spec.tunableParameters": groups, "spec.maxNumTrials": 3})))
    order = [("B", "16"), ("B", "2"), ("b", "16")]
    assert [(run.values["Z"], run.values["cpu"]) for run in plan.runs] == order
    assert (plan.count, plan.space_size) == (3, 4)


def test_a_plan_says_which_settings_have_no_effect():
    settings = [{"name": "seed", "value": "1"}, {"name": "acq_func", "value": "EI"}]
    (plan,) = expand(dumped(changed({"spec.algorithm.algorithmSettings": settings})))
    assert plan.notes == ["the algorithm setting acq_func has no effect"]


def test_several_documents_both_groups_and_a_missing_budget():
    old = {"apiVersion": "tuning.kubedl.io/v1alpha1", "metadata.name": "old"}
    plans = expand(
        b"---\n".join([dumped(changed()), dumped(changed(old | {"spec.maxNumTrials": None}))])
    )
    assert [(plan.name, plan.count) for plan in plans] == [("resnet", 3), ("old", 3)]


def test_a_range_may_be_continuous():
    space = {"min": 1e-5, "max": 0.1, "distribution": "logUniform"}
    (plan,) = expand(dumped(changed({**DOUBLE, SPACE: space, "spec.algorithm": None})))
    assert (plan.algorithm, plan.count, plan.space_size) == ("BayesianOpt", 4, None)


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"kind": "Deployment"}, "kind: 'Deployment' is not one of"),
        ({"apiVersion": "v1"}, "apiVersion: "),
        ({"metadata.name": None}, "metadata.name: is required"),
        ({"metadata.namespace": "a/b"}, "metadata.namespace: "),
        ({"spec": []}, "spec: "),
        ({"spec.maxNumTrial": 3}, "spec.maxNumTrial: unknown field; did you mean maxNumTrials?"),
        ({"spec.maxNumTrials": -1}, "spec.maxNumTrials: "),
        ({"spec.parallelism": "two"}, "spec.parallelism: "),
        ({"spec.parallelism": 10**6}, "spec.parallelism: "),
        ({"spec.objective.type": "best"}, "spec.objective.type: "),
        ({"spec.objective.objectiveMetricName": None}, "spec.objective.objectiveMetricName: "),
        ({"spec.algorithm.algorithmName": "magic"}, "spec.algorithm.algorithmName: "),
        ({"spec.tunableParameters": []}, "spec.tunableParameters: "),
        ({"spec.tunableParameters[0].category": "x"}, "spec.tunableParameters[0].category: "),
        ({"spec.tunableParameters": [group("env", "a", 1)] * 2}, "spec.tunableParameters[1]."),
        ({"spec.tunableParameters": [group("resource", "cpus", 1)]}, f"{PARAMETER}.name: "),
        ({"spec.tunableParameters": [group("resource", "cpu", 1, "x")]}, f"{SPACE}.list[1]: "),
        ({"spec.tunableParameters": [group("resource", "memory", "512m")]}, f"{SPACE}.list[0]: "),
        ({SPACE: {"list": "1,2"}}, f"{SPACE}.list: must be a list"),
        ({SPACE: {"list": [[1]]}}, f"{SPACE}.list[0]: "),
        ({**DOUBLE, SPACE: {"min": 0, "max": 1}}, f"{SPACE}.step: is required"),
        ({**DOUBLE, SPACE: {"min": 0, "max": 1, "step": 0}}, f"{SPACE}.step: "),
        ({**DOUBLE, SPACE: {"min": -1, "max": 1, "step": 1}}, f"{SPACE}.min: "),
        ({**DOUBLE, SPACE: {"min": 2, "max": 1, "step": 1}}, f"{SPACE}: min 2 exceeds max 1"),
        ({**DOUBLE, SPACE: {"min": 0, "max": ".inf", "step": 1}}, f"{SPACE}.max: "),
        ({"spec.clientTemplate": None}, "spec.clientTemplate: is required"),
        ({f"{CLIENT}.args": "x"}, f"{CLIENT}.args: must be a list"),
        ({f"{SERVER}.resources": {"limits": {"cpu": "x"}}}, f"{SERVER}.resources.limits.cpu: "),
        ({"spec.trimtab": {"limits": ["p99"]}}, "spec.trimtab.limits[0]: "),
        ({"spec.trimtab": {"baseline": {"x": 1}}}, "spec.trimtab.baseline: "),
    ],
)
def test_a_malformed_manifest_is_refused_with_the_path(changes, start):
    with pytest.raises(InvalidInputError) as raised:
        Bundle.read(dumped(changed(changes)))
    assert str(raised.value).startswith(start)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "no manifest"),
        (b"just text", "must be a mapping"),
        (b"a:\n\tb: 1", "line 2.*indent with plain spaces"),
        (b"a: 1\n# caf\xe9", "line 2: not UTF-8"),
        (EXPERIMENT.encode() * 2, "apiVersion is given twice"),
        (f"{EXPERIMENT}---\n{EXPERIMENT}".encode(), "document 2: metadata.name"),
        (ALIAS_BOMB.encode(), "aliases"),
        (b"&a [*a]", "nested"),
        (b"[" * 500_000, "nested"),
        (b"a: " + b"[" * 500_000, "nest"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(file, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Bundle.read(file)


def paths(value, path=""):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield f"{path}.{key}"
            yield from paths(value[key], f"{path}.{key}")


KEYS = st.sampled_from(["name", "metadata", "spec", "labels", "limits", "list", "x"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
EXTRA = [f"{SERVER}.{key}" for key in ("resources", "ports", "readinessProbe", "args")]


@pytest.mark.slow
@settings(max_examples=500)
@given(st.sampled_from([*paths(changed()), *EXTRA, "spec.trimtab"]), ANYTHING)
def test_whatever_is_accepted_can_be_turned_into_a_trial(path, value):
    file = json.dumps(changed({path: [] if value is None else value})).encode()
    plans = []
    with suppress(InvalidInputError):
        plans = expand(file)
    for plan in plans:
        assert workload(file, plan.runs[0].values).main.containers


def test_the_objects_have_the_contracts_names_and_the_templates_labels():
    changes = {
        "spec.servicePodTemplate.template.metadata": {"labels": {"app": "a"}},
        f"{SERVER}.ports": [{"containerPort": 9000}],
        "spec.tunableParameters": [group("resource", "nvidia.com/gpu", 1)],
    }
    service, deployment, job = workload(dumped(changed(changes)), {"nvidia.com/gpu": "1"}).objects
    labels = {"team": "7", "experiment": "resnet", "trial": "t"}
    pod = deployment["spec"]["template"]
    assert deployment["metadata"]["labels"] == job["metadata"]["labels"] == labels
    assert service["spec"]["selector"] == {**labels, "deployment": "t-deployment"}
    assert pod["metadata"]["labels"] == {**service["spec"]["selector"], "app": "a"}
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "ServiceName", "value": "t-service:9000"} in variables
    assert {"name": "NVIDIA_COM_GPU", "value": "1"} in variables
