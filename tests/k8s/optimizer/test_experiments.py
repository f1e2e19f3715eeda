"""Morphling's resources, with real pods."""

import pytest
import yaml

from tests.k8s.optimizer.manifests import (
    container,
    ended,
    experiment,
    identity_of,
    in_state,
    last_condition,
    let_go,
    owner_of,
    pod_template,
    python,
    running_pod,
    shell,
    trial,
)
from tests.support.cluster import POD_SECONDS
from trimtab.errors import InvalidInputError, NotFoundError, UnavailableError, WrongStateError

HELD_CLIENT = python("client", env=[{"name": "HOLD", "value": "1"}])
TRIALS = "trials.morphling.kubedl.io"
WORKLOADS = "deployments,services,jobs,pods"


def log_of(client, trial_name):
    return b"".join(client.trial_log(trial_name)).decode()


def is_kept(client, name):
    """Whether it has ended, and is known to have lost its resource."""
    found = client.experiment(name)
    return found.ended_at and "ResourceDeleted" in [each.type for each in found.conditions]


def test_an_experiment_finds_the_optimum_and_reports_the_oom_kills(kubectl, stack, client):
    name = f"{kubectl.namespace}/model"
    space = {"batch_size": ["2", "4"]}, {"memory": ["48Mi", "256Mi"]}
    kubectl.apply(experiment("model", *space, parallelism=2))
    found = ended(kubectl, "pe", "model")

    status = found["status"]
    assert (status["trialsSucceeded"], status["trialsFailed"]) == (2, 2)
    assert status["currentOptimalTrial"] == {
        "tunableParameters": [
            {"name": "batch_size", "value": "4", "category": "env"},
            {"name": "memory", "value": "256Mi", "category": "resource"},
        ],
        "objectiveMetricsObserved": [{"name": "qps", "value": "160"}],
    }
    header, row = (line.split() for line in kubectl("get", "pe").splitlines())
    assert header[:3] == ["NAME", "STATE", "AGE"]
    assert row[:2] + row[3:] == ["model", "Succeeded", "qps", "160", "batch_size=4", "memory=256Mi"]
    trials = kubectl.find(TRIALS, "experiment=model")
    assert {owner_of(each) for each in trials} == {identity_of(found)}
    assert {each["status"]["parameters"]: last_condition(each)["reason"] for each in trials} == {
        "batch_size=2 memory=48Mi": "OOMKilled",
        "batch_size=4 memory=48Mi": "OOMKilled",
        "batch_size=2 memory=256Mi": "Completed",
        "batch_size=4 memory=256Mi": "Completed",
    }
    assert not kubectl.find(WORKLOADS)

    best = stack.json("get", "experiment", name)["best"]
    assert best["metrics"] == {"qps": 160}
    assert "[service] serving batches of 4\n" in log_of(client, best["name"])
    assert "[client] counted 160\n" in log_of(client, best["name"])

    kubectl("delete", "pe", "model")
    kubectl.wait_for(lambda: is_kept(client, name) and not kubectl.find(TRIALS))
    assert stack.json("get", "experiment", name)["best"] == best
    assert "[client] counted 160\n" in log_of(client, best["name"])


def test_results_outlast_their_namespace_and_a_successor_of_their_name(kubectl, client):
    name = f"{kubectl.namespace}/model"
    # The third trial never ends. No other test has batches of these sizes.
    script = shell("((BATCH_SIZE == 13)) && sleep 1000; echo qps=$BATCH_SIZE")
    # The deletion of a namespace takes longer the more grace its pods have.
    template = {"spec": pod_template(script, terminationGracePeriodSeconds=1)}
    document = experiment("model", {"batch_size": ["11", "12", "13"]}, clientTemplate=template)
    kubectl.apply(document)

    def states_of(name):
        return [trial.state for trial in client.experiment(name).trials]

    kubectl.wait_for(
        lambda: states_of(name) == ["succeeded", "succeeded", "running"],
        ignoring=NotFoundError,
        seconds=3 * POD_SECONDS,
    )
    running_pod(kubectl, "job-name")
    kubectl("delete", "namespace", kubectl.namespace)
    kubectl.wait_for(lambda: is_kept(client, name))
    old = client.experiment(name)
    # Losing its pods is no failure of the third configuration.
    assert (old.state, states_of(name)) == ("stopped", ["succeeded", "succeeded", "killed"])
    with pytest.raises(WrongStateError, match="its resource has been deleted"):
        client.resume_experiment(name)

    kubectl("create", "namespace", kubectl.namespace)
    document = experiment(
        "model", {"batch_size": ["11", "12", "14", "15"]}, clientTemplate=template
    )
    document["spec"] |= {"algorithm": {"algorithmName": "BayesianOpt"}, "maxNumTrials": 1}
    kubectl.apply(document)
    assert ended(kubectl, "pe", "model")["status"]["trialsSucceeded"] == 1
    earlier = f"{name}.{old.uid[:8]}"
    assert [each.experiment for each in client.experiment(name).warm_start] == [earlier]
    moved = client.experiment(earlier)
    assert [trial.metrics.get("qps") for trial in moved.trials] == [11, 12, None]
    assert "qps=12" in log_of(client, moved.best.name)

    client.delete_experiment(earlier)
    assert earlier not in [each.name for each in client.experiments()]
    assert states_of(name) == ["succeeded"]


def test_a_trial_fails_with_what_kubernetes_says(kubectl):
    # With no pod behind it, this registry refuses every connection.
    kubectl("create", "service", "clusterip", "registry", "--tcp=5000")
    image = f"{kubectl.get('service', 'registry')['spec']['clusterIP']}:5000/missing:1"
    missing = container("server", ["true"], image=image)
    vast = python("server", resources={"requests": {"cpu": "4000"}})
    failures = {
        "crash": ({"server": shell("echo no such model; exit 3")}, "CrashLoopBackOff", "no such m"),
        "image": ({"server": missing}, "ImagePullBackOff", image),
        "room": ({"server": vast}, "Unschedulable", "Insufficient cpu"),
        "dies": ({"requestTemplate": "die"}, "ServiceCrashed", "status 3"),
        "client": ({"client": shell("echo bad flag; exit 2")}, "Error", "status 2: bad flag"),
    }
    volume = {"name": "model", "configMap": {"name": "absent"}}
    mounts = shell("true", volumeMounts=[{"name": "model", "mountPath": "/model"}])
    template = {"spec": pod_template(mounts, volumes=[volume])}
    failures["mount"] = {"clientTemplate": template}, "StartError", '"absent" not found'
    legacy = "tuning.kubedl.io/v1alpha1"
    kubectl.apply(*(trial(n, api_version=legacy, **how) for n, (how, _, _) in failures.items()))
    for name, (_, reason, words) in failures.items():
        condition = last_condition(ended(kubectl, "trials.tuning.kubedl.io", name))
        assert (name, condition["type"], condition["reason"]) == (name, "Failed", reason)
        assert words in condition["message"]
    kubectl("delete", "service", "registry")
    kubectl.wait_for(lambda: not kubectl.find(WORKLOADS))


def test_what_the_cli_submits_becomes_the_contracts_objects_and_goes_with_it(kubectl, client):
    document = experiment("model", {"batch_size": ["4"]}, client=HELD_CLIENT)
    document["metadata"] |= {"namespace": kubectl.namespace, "labels": {"team": "a"}}
    # Another namespace in a template means nothing.
    document["spec"]["clientTemplate"]["metadata"] = {"namespace": "kube-system"}
    (started,) = client.apply(yaml.safe_dump(document))
    running_pod(kubectl, "job-name")

    (owner,) = kubectl.find(TRIALS)
    assert owner_of(owner) == ("ProfilingExperiment", "model", started.uid)
    assert kubectl.get("pe", "model")["metadata"]["uid"] == started.uid
    name = owner["metadata"]["name"]
    labels = {"team": "a", "experiment": "model", "trial": name}
    made = {each["metadata"]["name"]: each for each in kubectl.find("deployments,services,jobs")}
    assert {key: each["metadata"].get("labels") for key, each in made.items()} == {
        f"{name}-deployment": labels,
        f"{name}-service": None,
        f"{name}-client-job": labels,
    }
    assert {owner_of(each) for each in made.values()} == {identity_of(owner)}
    assert in_state(kubectl, TRIALS, name, "Running")

    client.delete_experiment(started.name)
    assert not kubectl.find(f"pe,{WORKLOADS}")
    kubectl.wait_for(lambda: not kubectl.find(TRIALS))


def test_a_mistake_is_refused_in_the_status_and_can_be_mended(kubectl, client):
    quick = {"client": shell("echo qps=$BATCH_SIZE"), "maxNumTrials": 1}
    kubectl.apply(experiment("model", {"batch_size": ["1", "2"]}, {"memmory": ["1Gi"]}, **quick))
    refusal = last_condition(ended(kubectl, "pe", "model"))
    assert (refusal["type"], refusal["reason"]) == ("Failed", "Refused")
    assert "did you mean memory?" in refusal["message"]

    kubectl.apply(experiment("model", {"batch_size": ["1", "2"]}, **quick))
    assert in_state(kubectl, "pe", "model", "Succeeded")["status"]["trialsTotal"] == 1

    def status():
        return kubectl.get("pe", "model")["status"]

    kubectl.apply(experiment("model", {"batch_size": ["7"]}, **quick))
    kubectl.wait_for(lambda: status()["conditions"][0]["type"] == "EditRefused")
    assert status()["optimalParameters"] == "batch_size=1"
    kubectl.apply(experiment("model", {"batch_size": ["1", "2"]}, **quick | {"maxNumTrials": 2}))
    kubectl.wait_for(lambda: status()["optimalParameters"] == "batch_size=2")
    assert "EditRefused" not in [each["type"] for each in status()["conditions"]]

    with pytest.raises(InvalidInputError, match="every trial needs an image"):
        client.tune(["echo", "x={x}"], {"x": [1]}, maximize="x")


def test_deleting_the_optimizers_pods_loses_and_repeats_nothing(kubectl, system, client):
    name = f"{kubectl.namespace}/model"
    kubectl.apply(experiment("model", {"batch_size": ["2", "4"]}, client=HELD_CLIENT))

    def held_client(number):
        def trials():
            return client.experiment(name).trials[number - 1 :]

        trial_name = kubectl.wait_for(trials, ignoring=(NotFoundError, UnavailableError))[0].name
        kubectl.wait_for(lambda: "counted" in log_of(client, trial_name), ignoring=UnavailableError)
        return running_pod(kubectl, f"job-name={trial_name.partition('/')[2]}-client-job")

    first = held_client(1)
    system("delete", "pod", system.leader_of("optimizer-service", "cluster"))
    let_go(kubectl, first)
    second = held_client(2)
    # With no replica left, one experiment's client tries to save, and another is deleted.
    kubectl.apply(trial("other", server=shell("sleep 1000")))
    in_state(kubectl, TRIALS, "other", "Pending")
    system("scale", "deployment/optimizer-service", "--replicas=0")
    try:
        system.wait_for(lambda: not system.find("pods", "app.kubernetes.io/name=optimizer-service"))
        let_go(kubectl, second)
        kubectl("delete", TRIALS, "other")
    finally:
        system("scale", "deployment/optimizer-service", "--replicas=2")
        system.wait_until_ready()

    status = ended(kubectl, "pe", "model")["status"]
    assert (status["trialsTotal"], status["trialsSucceeded"]) == (2, 2)
    trials = kubectl.wait_for(lambda: client.experiment(name).trials, ignoring=UnavailableError)
    assert [(each.metrics["qps"], each.restarts) for each in trials] == [(120, 0), (160, 0)]
    for each in trials:
        log = log_of(client, each.name)
        assert [log.count(word) for word in ("serving", "counted", "saved")] == [1, 1, 1]
    pods = {e["involvedObject"]["name"] for e in kubectl.find("events") if e["reason"] == "Started"}
    assert len([pod for pod in pods if pod.startswith("model-")]) == 4
    kubectl.wait_for(lambda: is_kept(client, f"{kubectl.namespace}/other"))
