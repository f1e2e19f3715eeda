"""Manifests whose pods really run, and ways to read their status."""

from pathlib import Path

import yaml

from tests.support.cluster import POD_SECONDS
from tests.support.deployed import IMAGE

TRUSTED = "test-trusted"
ALLOWED_SOURCE = f"http://files.{TRUSTED}:8000/allowed"
MORPHLING, CPE = "morphling.kubedl.io/v1alpha1", "cpe.cogadvisor.io/v1"
_PROGRAMS = Path(__file__).with_name("programs")


def container(name, command, **fields):
    return {"name": name, "image": IMAGE, "command": command, **fields}


def python(program, **fields):
    return container(program, ["python", "-c", (_PROGRAMS / f"{program}.py").read_text()], **fields)


def shell(script, **fields):
    return container("main", ["bash", "-c", script], **fields)


def pod_template(*containers, **fields):
    return {"template": {"spec": {"containers": list(containers), **fields}}}


def resource(api_version, kind, name, spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def trial(name, server=None, client=None, api_version=MORPHLING, **fields):
    spec = {
        "objective": {"type": "maximize", "objectiveMetricName": "qps"},
        "servicePodTemplate": pod_template(server or python("server")),
        "clientTemplate": {"spec": pod_template(client or python("client"))},
        "samplingResult": [{"name": "batch_size", "value": "2", "category": "env"}],
        "trimtab": {"confirmations": 0},
    }
    return resource(api_version, "Trial", name, spec | fields)


def experiment(name, env, resources=None, **fields):
    document = trial(name, algorithm={"algorithmName": "grid"}, **fields)
    del document["spec"]["samplingResult"]
    document["spec"]["tunableParameters"] = [
        {
            "category": category,
            "parameters": [
                {"name": key, "parameterType": "discrete", "feasibleSpace": {"list": values}}
                for key, values in parameters.items()
            ],
        }
        for category, parameters in {"env": env, "resource": resources}.items()
        if parameters
    ]
    return document | {"kind": "ProfilingExperiment"}


def benchmark(name, job, operator=None, **fields):
    spec = {
        "benchmarkOperator": operator or {"name": "none"},
        "benchmarkSpec": yaml.safe_dump(job, width=1000),
        "parserKey": "pairs:score",
    }
    return resource(CPE, "Benchmark", name, spec | fields)


def state_of(found):
    """What kubectl's column State shows."""
    conditions = (found or {}).get("status", {}).get("conditions")
    return conditions[-1]["type"] if conditions else None


def in_state(kubectl, kind, name, *states):
    """The resource, once it is in one of these states."""

    def reached():
        return state_of(found := kubectl.get(kind, name)) in states and found

    # An experiment starts several pods in turn.
    return kubectl.wait_for(reached, seconds=3 * POD_SECONDS)


def ended(kubectl, kind, name):
    return in_state(kubectl, kind, name, "Succeeded", "Failed", "Killed")


def last_condition(found):
    return found["status"]["conditions"][-1]


def owner_of(found):
    (owner,) = found["metadata"]["ownerReferences"]
    return owner["kind"], owner["name"], owner["uid"]


def identity_of(found):
    return found["kind"], found["metadata"]["name"], found["metadata"]["uid"]


def let_go(kubectl, pod):
    """For a program that waits for this file. Its end may cut the command short."""
    kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/go", check=False)


def running_pod(kubectl, labels):
    def running():
        return [pod for pod in kubectl.find("pods", labels) if pod["status"]["phase"] == "Running"]

    (pod,) = kubectl.wait_for(running)
    return pod
