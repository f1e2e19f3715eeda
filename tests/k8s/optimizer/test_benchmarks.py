"""CPE's resources. For operators that are not there, the test plays their part."""

import json

import pytest
import yaml

from tests.k8s.optimizer.manifests import (
    CPE,
    benchmark,
    ended,
    identity_of,
    last_condition,
    let_go,
    owner_of,
    pod_template,
    resource,
    running_pod,
    shell,
)
from tests.support.cluster import Kubectl
from trimtab.errors import UnavailableError

BENCHMARKS = "benchmarks.cpe.cogadvisor.io"
TUNED, TUNING_NAMESPACE = "tuned.openshift.io/v1", "openshift-cluster-node-tuning-operator"
# Asks a replica for a raw log, from inside its pod.
READ_RAW_LOG = """
import json, sys, urllib.request
token = open("/run/secrets/trimtab/reader-token").read().strip()
headers = {"Authorization": f"Bearer {token}"}
request = urllib.request.Request("http://127.0.0.1:8902/log", sys.argv[1].encode(), headers)
print(json.load(urllib.request.urlopen(request))["msg"], end="")
"""


def set_status(kubectl, kind, name, status):
    kubectl("patch", kind, name, "--type=merge", f"--patch={json.dumps({'status': status})}")


def best_values(found):
    return [(each["build"], each["performanceValue"]) for each in found["status"]["bestResults"]]


def test_a_benchmark_gives_best_results(kubectl, system, client):
    job = pod_template(shell("echo score=$(( {{.threads}} * 10 + TRIMTAB_REPETITION ))"))
    iteration = {"configurations": [{"name": "threads", "values": ["1", "3"]}]}
    kubectl.apply(benchmark("cpu", job, iterationSpec=iteration, repetition=2))
    found = ended(kubectl, BENCHMARKS, "cpu")

    assert found["status"]["jobCompleted"] == "4/4"
    (best,) = found["status"]["bestResults"]
    assert (best["configurations"], best["performanceValue"]) == ({"threads": "3"}, "30.500000")
    jobs = kubectl.find("jobs", "cpe-benchmark=cpu")
    hashes = {each["hash"] for each in found["status"]["hash"]}
    assert {each["metadata"]["name"] for each in jobs} == {f"cpu-cpeh-{each}" for each in hashes}
    assert {owner_of(each) for each in jobs} == {identity_of(found)}
    assert not kubectl.find("pods")

    result = found["status"]["results"][0]
    run = result["repetitions"][0]
    request = json.dumps({"benchmark": "cpu", "job": run["job"], "pod": run["pod"]})
    logs = [
        system("exec", pod, "--", "python", "-c", READ_RAW_LOG, request)
        for pod in system.pods_of("optimizer-service")
    ]
    assert logs == [f"score={float(run['performanceValue']):.0f}\n"] * 2

    kubectl("delete", BENCHMARKS, "cpu")
    name = f"{kubectl.namespace}/cpu"
    kubectl.wait_for(lambda: client.experiment(name).conditions[0].type == "ResourceDeleted")
    kubectl.wait_for(lambda: not kubectl.find("jobs"))

    # Its successor's jobs have the same names, and this one comes from the CLI.
    job = pod_template(shell("echo score=7"))
    again = benchmark("cpu", job, iterationSpec=iteration)
    again["metadata"]["namespace"] = kubectl.namespace
    client.apply(yaml.safe_dump(again))
    assert best_values(ended(kubectl, BENCHMARKS, "cpu")) == [("init", "7.000000")]
    earlier = f"{name}.{found['metadata']['uid'][:8]}"
    kept = client.experiment(earlier).trials
    assert sorted(each.metrics["score"] for each in kept) == [10, 11, 30, 31]
    assert (
        f"score={kept[0].metrics['score']:.0f}" in b"".join(client.trial_log(kept[0].name)).decode()
    )
    client.delete_experiment(earlier)
    assert [each.metrics["score"] for each in client.experiment(name).trials] == [7, 7]
    assert kubectl.get(BENCHMARKS, "cpu")


def test_a_manifests_secret_reaches_its_pod_and_not_the_record(kubectl, system, client):
    job = pod_template(shell("T=--api-key=sesame-42; echo ${T#*=}; echo score=${#T}"))
    kubectl.apply(benchmark("keyed", job))
    found = ended(kubectl, BENCHMARKS, "keyed")
    assert best_values(found) == [("init", "19.000000")]
    stored = client.experiment(name := f"{kubectl.namespace}/keyed")
    assert b"sesame" not in bytes(stored) + b"".join(client.trial_log(stored.trials[0].name))
    assert system.get("secret", f"trimtab-private-{stored.uid}")
    client.delete_experiment(name)
    assert system.get("secret", f"trimtab-private-{stored.uid}") is None


def test_jobs_that_do_not_fit_together_take_turns(kubectl):
    # They share a port of the node, and the first holds it for twice TRIMTAB_PENDING_SECONDS.
    ports = [{"containerPort": 18765, "hostPort": 18765}]
    job = pod_template(shell("until [ -e /tmp/go ]; do sleep .2; done; echo score=1", ports=ports))
    job["template"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": first_node(kubectl)}
    iteration = {"iterations": [{"name": "n", "values": ["1", "2"]}]}
    kubectl.apply(benchmark("turns", job, iterationSpec=iteration))
    first = running_pod(kubectl, "job-name")
    # A stranger that waits for the same port shows when patience has run out.
    kubectl.apply(benchmark("stranger", job))
    assert "no node has room" in last_condition(ended(kubectl, BENCHMARKS, "stranger"))["message"]
    let_go(kubectl, first)
    let_go(kubectl, running_pod(kubectl, f"job-name!={first['metadata']['labels']['job-name']}"))
    assert ended(kubectl, BENCHMARKS, "turns")["status"]["jobCompleted"] == "2/2"


def test_the_adaptors_find_their_operators_results(kubectl, stand_ins):
    succeeded = {"type": "Succeeded", "status": "True", "reason": "MPIJobSucceeded"}
    failed = {"type": "Failed", "status": "True", "message": "worker 1 has gone"}
    mpi, torch = ("kubeflow.org/v2beta1", "MPIJob"), ("kubeflow.org/v1", "PyTorchJob")
    ripsaw = "ripsaw.cloudbulldozer.io/v1alpha1", "Benchmark"
    # The job's kind, the name of its pod, and how the operator would end it.
    cases = {
        "mpi": (mpi, "{}-launcher-x", {"conditions": [succeeded]}),
        "kubeflow": (torch, "master-0", {"conditions": [succeeded]}),
        "ripsaw": (ripsaw, "iperf3-client-1a2b", {"state": "Complete", "suuid": "1a2b"}),
        "default": (torch, "doomed-0", {"conditions": [failed]}),
    }
    stand_ins(mpi, torch, ripsaw)
    for adaptor, ((api_version, kind), _, _) in cases.items():
        spec = {"apiVersion": api_version, "kind": kind, "adaptor": adaptor, "deploySpec": {}}
        operator = {"name": adaptor, "namespace": kubectl.namespace}
        kubectl.apply(
            resource(CPE, "BenchmarkOperator", adaptor, spec),
            benchmark(adaptor, {"workload": {"name": "iperf3"}}, operator),
        )
    pods, endings = [finishing_pod("a-bystander", "", 999)], []
    for score, (adaptor, ((api_version, kind), pod, status)) in enumerate(cases.items(), 1):
        plural = f"{kind.lower()}s.{api_version.partition('/')[0]}"
        (job,) = kubectl.wait_for(lambda: kubectl.find(plural, f"cpe-benchmark={adaptor}"))  # noqa: B023
        name = job["metadata"]["name"]
        pods.append(finishing_pod(pod.format(name), name, score))
        endings.append((plural, name, status))
    kubectl.apply(*pods)
    kubectl("wait", "pods", "--all", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=180s")
    for ending in endings:
        set_status(kubectl, *ending)

    for score, adaptor in enumerate(("mpi", "kubeflow", "ripsaw"), 1):
        assert best_values(ended(kubectl, BENCHMARKS, adaptor)) == [("init", f"{score}.000000")]
    assert "worker 1 has gone" in last_condition(ended(kubectl, BENCHMARKS, "default"))["message"]
    assert [pod["metadata"]["name"] for pod in kubectl.find("pods")] == ["a-bystander"]


def test_a_benchmark_may_not_make_any_kind_or_tune_nodes_from_any_namespace(kubectl):
    spec = {"apiVersion": "v1", "kind": "Service", "deploySpec": {}}
    selection = {"location": ".template.spec.nodeSelector", "values": ["fast"]}
    kubectl.apply(
        resource(CPE, "BenchmarkOperator", "any", spec),
        benchmark("kind", {"type": "NodePort"}, {"name": "any", "namespace": kubectl.namespace}),
        benchmark("nodes", pod_template(shell("true")), iterationSpec={"nodeSelection": selection}),
    )
    for name, cure in {"kind": "TRIMTAB_JOB_KINDS", "nodes": "TRIMTAB_TRUSTED_NAMESPACES"}.items():
        assert cure in last_condition(ended(kubectl, BENCHMARKS, name))["message"]
    assert not kubectl.find("services,jobs")


def test_a_completed_build_is_measured(kubectl, stand_ins):
    def build(name, config, phase):
        status = {"phase": phase, "config": {"kind": "BuildConfig", "name": config}}
        return resource("build.openshift.io/v1", "Build", name, {}) | {"status": status}

    job = pod_template(shell("echo score=${#TRIMTAB_BUILD}"))
    tracked = [{"name": "app", "namespace": kubectl.namespace}]
    kubectl.apply(benchmark("app", job, trackBuildConfigs=tracked))
    ended(kubectl, BENCHMARKS, "app")
    stand_ins(("build.openshift.io/v1", "Build"))
    kubectl.apply(
        build("other-1", "other", "Complete"),
        build("app-1", "app", "Failed"),
        build("app-2", "app", "Running"),
    )
    set_status(kubectl, "builds", "app-2", {"phase": "Complete"})

    name = f"{kubectl.namespace}-app-2"
    expected = [("init", "4.000000"), (name, f"{len(name)}.000000")]
    kubectl.wait_for(lambda: best_values(kubectl.get(BENCHMARKS, "app")) == expected)
    assert kubectl.get(BENCHMARKS, "app")["status"]["builds"] == [name]


def finishing_pod(name, job, score):
    spec = pod_template(shell(f"echo score={score}"), restartPolicy="Never")["template"]["spec"]
    return resource("v1", "Pod", name, spec) | {
        "metadata": {"name": name, "labels": {"job-name": job}}
    }


def first_node(kubectl):
    nodes = [node for node in kubectl.find("nodes") if not node["spec"].get("taints")]
    return nodes[0]["metadata"]["name"]


class TuningOperator:
    """Plays OpenShift's Node Tuning Operator for one node, which starts as `profile=former`."""

    def __init__(self, kubectl, node):
        self.kubectl, self.node = kubectl, node

    def label(self):
        return self.kubectl.get("node", self.node)["metadata"]["labels"]["profile"]

    def take(self, profile):
        """Wait for the node to get this label, and say that its profile is applied."""
        self.kubectl.wait_for(lambda: self.label() == profile)
        status = {"tunedProfile": profile, "conditions": [{"type": "Applied", "status": "True"}]}
        self.kubectl.apply(resource(TUNED, "Profile", self.node, {}) | {"status": status})

    def benchmark(self, name, profiles, script, **fields):
        selection = {
            "location": ".template.spec.nodeSelector",
            "values": profiles,
            "selector": {"matchLabels": {"kubernetes.io/hostname": self.node}},
        }
        job = pod_template(shell(script))
        return benchmark(name, job, iterationSpec={"nodeSelection": selection}, **fields)


@pytest.fixture
def tuning(stand_ins):
    stand_ins((TUNED, "Tuned"), (TUNED, "Profile"))
    own = Kubectl(TUNING_NAMESPACE)
    own.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": TUNING_NAMESPACE}})
    own("apply", "--filename=k8s/optional/node-tuning.yaml")
    own("label", "node", node := first_node(own), "profile=former")
    yield TuningOperator(own, node)
    own("label", "node", node, "profile-")
    own("delete", "--filename=k8s/optional/node-tuning.yaml")


def test_a_profile_lasts_as_long_as_its_job_even_if_the_optimizer_does_not(
    trusted, system, client, tuning
):
    script = "until [ -e /tmp/go ]; do sleep .2; done; echo score=7"
    trusted.apply(tuning.benchmark("tuned", ["fast", "unknown"], script))
    trusted.wait_for(lambda: tuning.label() == "fast")
    assert not trusted.find("jobs")
    tuning.take("fast")
    pod = running_pod(trusted, "job-name")
    system("delete", "pods", *system.pods_of("optimizer-service"), "--grace-period=1")
    assert tuning.label() == "fast"
    let_go(trusted, pod)
    system.wait_until_ready()

    found = ended(trusted, BENCHMARKS, "tuned")
    assert best_values(found) == [("init", "7.000000")]
    name = f"{trusted.namespace}/tuned"
    trials = trusted.wait_for(lambda: client.experiment(name).trials, ignoring=UnavailableError)
    assert [each.reason for each in trials] == ["Completed", "ProfileNotApplied"]
    assert trials[0].benchmark.pod == pod["metadata"]["name"]
    assert tuning.label() == "former"
    assert "trimtab/" not in json.dumps(trusted.get("node", tuning.node)["metadata"])


def test_each_round_of_a_search_gets_its_own_tuned_object(trusted, client, tuning):
    document = tuning.benchmark("auto", ["auto-tuned"], "echo score=5", trimtab={"tuningRounds": 1})
    document["metadata"]["namespace"] = trusted.namespace
    space = {"kind": "ConfigMap", "data": {"sysctl.int": "vm.swappiness=10,20,10"}}
    client.apply(json.dumps([document, space]))
    seen = set()
    for _ in ("the round", "the last run"):
        trusted.wait_for(lambda: tuning.label() == "auto-tuned")
        tuned = tuning.kubectl.get("tuned", "auto-tuned")
        assert "[sysctl]\nvm.swappiness=" in tuned["spec"]["profile"][0]["data"]
        seen.add(tuned["metadata"]["uid"])
        tuning.take("auto-tuned")
        tuning.take("former")

    assert best_values(ended(trusted, BENCHMARKS, "auto")) == [("init", "5.000000")]
    assert len(seen) == 2
    assert tuning.kubectl.get("tuned", "auto-tuned") is None
