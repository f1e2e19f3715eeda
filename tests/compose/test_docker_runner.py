"""Trials and benchmark jobs as containers, with docker-compose.docker-runner.yml."""

import json

import pytest
import yaml

from tests.compose.project import DOCKER_RUNNER
from tests.manifests.cpe.manifests import benchmark, items
from tests.manifests.morphling.manifests import CLIENT, SERVER, changed, dumped, group
from tests.support.deployed import IMAGE, output_of
from tests.support.waiting import wait_for

# Holds 100 MiB, and answers with the setting that it was given.
SERVICE = """
import http.server, os
weights = b"w" * 100 * 2**20
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(os.environ["BATCH_SIZE"].encode())
print("serving")
http.server.HTTPServer(("", 8500), Handler).serve_forever()
"""
# Saves its result where Morphling's clients do. The best batch size is 16.
LOAD = """
import asyncio, os, urllib.request
from trimtab_cli.load.trial import Trial
batch = float(urllib.request.urlopen("http://" + os.environ["ServiceName"]).read())
asyncio.run(Trial.find(os.environ).save({"qps": 100 - abs(batch - 16)}))
"""
UNTIL_RELEASED = "echo early=1; until [ -e /tmp/go ]; do sleep 0.1; done"


@pytest.fixture(scope="module", autouse=True)
def _with_the_docker_runner(compose, stack):
    compose.up(DOCKER_RUNNER)


def containers(*flags):
    ours = "--filter=label=trimtab.trial", "--filter=name=^trimtab-[0-9a-f]{12}-"
    return output_of("docker", "ps", "--quiet", "--no-trunc", *ours, *flags).split()


def wait_until_none_is_left():
    wait_for(lambda: containers("--all") == [], pause=0.5)


def experiment(name, changes=()):
    namespace, _, short = name.partition("/")
    document = {
        "metadata.name": short,
        "metadata.namespace": namespace,
        "spec.maxNumTrials": 1,
        "spec.trimtab": {"confirmations": 0},
        f"{SERVER}.image": IMAGE,
        f"{SERVER}.command": ["python", "-c", SERVICE],
        f"{CLIENT}.image": IMAGE,
        f"{CLIENT}.command": ["python", "-c", LOAD],
    }
    return dumped(changed(document | dict(changes)))


def jobs(name, script, pod=(), *, iteration=None, container=(), **job):
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script], **dict(container)}
    spec = {"template": {"spec": {"containers": [main], **dict(pod)}}, **job}
    text = yaml.safe_dump(spec, width=1000)
    return benchmark(name, benchmarkSpec=text, iteration=iteration)


def log_of(client, trial):
    return b"".join(client.trial_log(trial.name)).decode()


def test_an_experiment_finds_its_optimum_and_too_little_memory_is_oomkilled(client, name):
    changes = {
        "spec.maxNumTrials": 4,
        "spec.tunableParameters": [
            group("env", "batch.size", "2", "16"),
            group("resource", "memory", "48Mi", "256Mi"),
        ],
        f"{SERVER}.readinessProbe": {"httpGet": {"path": "/", "port": 8500}},
    }
    (ended,) = client.apply(experiment(name, changes), wait=True)
    outcomes = {
        (t.values["batch.size"], t.values["memory"]): t.metrics.get("qps", t.reason)
        for t in ended.trials
    }
    assert outcomes == {
        ("2", "48Mi"): "OOMKilled",
        ("16", "48Mi"): "OOMKilled",
        ("2", "256Mi"): 86,
        ("16", "256Mi"): 100,
    }
    assert ended.best.values == {"batch.size": "16", "memory": "256Mi"}
    assert "[service] serving" in log_of(client, ended.best)
    wait_until_none_is_left()


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({f"{SERVER}.image": "127.0.0.1:1/absent:1"}, "ErrImagePull", "127.0.0.1:1/absent:1"),
        ({f"{SERVER}.command": ["absent"]}, "StartError", "absent"),
        (
            {f"{SERVER}.command": ["sh", "-c", "echo no such model >&2; exit 3"]},
            "ServiceCrashed",
            "the service exited with status 3: no such model",
        ),
        (
            {
                f"{SERVER}.readinessProbe": {"exec": {"command": ["false"]}},
                "spec.serviceProgressDeadline": 3,
            },
            "ProgressDeadlineExceeded",
            "not ready after 3 s",
        ),
    ],
    ids=["no image", "no program", "crash", "never ready"],
)
def test_a_trial_fails_with_its_cause(client, name, changes, reason, words):
    (ended,) = client.apply(experiment(name, changes), wait=True)
    (trial,) = ended.trials
    assert trial.reason == reason
    assert words in trial.message
    wait_until_none_is_left()


def test_a_benchmark_gives_best_results_from_its_containers_output(stack, name):
    manifest = jobs(
        name,
        "echo score=$(({{ .c }} * 2)) user=$(id -u)",
        {"initContainers": [{"name": "first", "image": IMAGE, "command": ["echo", "prepared"]}]},
        iteration={"configurations": items(c=[1, 3])},
    )
    shown = stack.json("apply", "-f", "-", "--wait", input=manifest.decode())
    (best,) = shown["bestResults"]
    assert (best["configurations"], best["performanceValue"]) == ({"c": "3"}, "6.000000")
    log = stack.cli("logs", shown["best"]["name"]).stdout
    assert log == "[first] prepared\n[main] score=6 user=10001\n"


def test_a_pods_containers_share_localhost(client, name):
    probe = {"exec": {"command": ["bash", "-c", ": </dev/tcp/127.0.0.1/8500"]}}
    beside = {
        "name": "beside",
        "image": IMAGE,
        "command": ["sleep", "600"],
        "readinessProbe": probe,
    }
    server = {"name": "server", "image": IMAGE, "command": ["python", "-c", SERVICE]}
    changes = {SERVER.removesuffix("[0]"): [server, beside], "spec.serviceProgressDeadline": 120}
    (ended,) = client.apply(experiment(name, changes), wait=True)
    assert ended.state == "succeeded", [trial.message for trial in ended.trials]


def test_a_job_has_its_limits_and_no_secret_and_deleting_it_removes_it(stack, client, name):
    resources = {"requests": {"cpu": "250m"}, "limits": {"cpu": "1500m", "memory": "64Mi"}}
    client.apply(jobs(name, UNTIL_RELEASED, container={"resources": resources}))
    (running,) = json.loads(output_of("docker", "inspect", *wait_for(containers, pause=0.5)))
    host = running["HostConfig"]
    assert (host["Memory"], host["CpuShares"]) == (64 * 2**20, 256)
    assert host["CpuQuota"] / host["CpuPeriod"] == 1.5
    assert not running["Mounts"]
    assert not [v for v in running["Config"]["Env"] if "TOKEN" in v or "_URL" in v]
    stack.cli("delete", "benchmark", name)
    wait_until_none_is_left()


def test_after_a_crash_the_running_container_is_adopted(compose, client, name):
    client.apply(jobs(name, f"{UNTIL_RELEASED}; echo score=7 host=$(hostname)"))
    (container,) = wait_for(containers, pause=0.5)
    (trial,) = client.experiment(name).trials
    wait_for(lambda: "early=1" in log_of(client, trial))
    compose("kill", "optimizer-service")
    compose.up(DOCKER_RUNNER)
    output_of("docker", "exec", container, "touch", "/tmp/go")
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.metrics["score"], trial.restarts) == (7, 0)
    assert log_of(client, trial) == f"early=1\nscore=7 host={container[:12]}\n"
    wait_until_none_is_left()


def test_a_stop_leaves_no_container_and_the_job_starts_again_afterwards(compose, client, name):
    client.apply(jobs(name, f"{UNTIL_RELEASED}; echo score=7"))
    wait_for(containers, pause=0.5)
    compose("stop", "optimizer-service")
    assert containers("--all") == []
    compose.up(DOCKER_RUNNER)
    (container,) = wait_for(containers, pause=0.5)
    output_of("docker", "exec", container, "touch", "/tmp/go")
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.metrics["score"], trial.restarts) == (7, 1)


def test_a_plain_command_is_refused_with_the_cure(stack):
    refused = stack.cli("tune", "--param", "n=1,2", "--maximize", "x", "--", "true", status=2)
    assert "apply a manifest" in refused.stderr
