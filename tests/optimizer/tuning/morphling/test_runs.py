"""Morphling's experiments on the local runner, with a stand-in service and client."""

import socket

import pytest
import yaml
from grpclib import GRPCError, Status
from grpclib.client import Channel

from tests.manifests.morphling.manifests import CLIENT, SERVER, changed, dumped, group
from tests.optimizer.tuning.morphling import stand_ins
from tests.optimizer.tuning.morphling.stand_ins import facts_of
from tests.support.waiting import wait_for
from trimtab.errors import AlreadyExistsError, InvalidInputError, NotFoundError
from trimtab_core.rpc.wire import Codec
from trimtab_protos.api import storage

IMAGES = {"example/server": stand_ins.SERVICE, "example/client": stand_ins.CLIENT}
IMAGE_FLAGS = [f"--image={image}={command}" for image, command in IMAGES.items()]
ONE_TRIAL = {"spec.maxNumTrials": 1}


@pytest.fixture
def manifest(name):
    namespace, _, short = name.partition("/")
    return lambda changes=(): changed(
        {"metadata.name": short, "metadata.namespace": namespace, **dict(changes)}
    )


def run(client, document, **options):
    return client.apply(dumped(document), **{"images": IMAGES, "wait": True, **options})[0]


def variables(**values):
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def test_apply_runs_an_experiment_and_get_shows_morphlings_status(stack, manifest, name):
    file = dumped(manifest({"spec.parallelism": 2, "spec.trimtab": {"confirmations": 0}})).decode()
    result = stack.json("apply", "-f", "-", "--wait", *IMAGE_FLAGS, input=file)
    assert result["best"]["values"] == {"batch.size": "16"}
    assert result["best"]["metrics"] == {"qps": 160, "p99_ms": 7}
    shown = stack.cli("get", "pe", name, "-o", "yaml").stdout
    status = yaml.safe_load(shown)["status"]
    assert status["currentOptimalTrial"] == {
        "tunableParameters": [{"name": "batch.size", "value": "16", "category": "env"}],
        "objectiveMetricsObserved": [
            {"name": "qps", "value": "160"},
            {"name": "p99_ms", "value": "7"},
        ],
    }
    assert [(c["type"], c["status"]) for c in status["conditions"]] == [
        ("Created", "True"),
        ("Running", "False"),
        ("Completed", "True"),
        ("Succeeded", "True"),
    ]
    assert status["trialsTotal"] == status["trialsSucceeded"] == len(status["trialResultList"]) == 3
    assert "trialsFailed" not in status
    trial = stack.cli("get", "trial", f"test/{status['succeededTrialList'][0]}", "-o", "yaml")
    trial = yaml.safe_load(trial.stdout)
    assert trial["metadata"]["labels"] == {"team": "7", "experiment": name.partition("/")[2]}
    assert [c["type"] for c in trial["status"]["conditions"] if c["status"] == "True"] == [
        "Created",
        "Succeeded",
    ]
    assert stack.json("apply", "-f", "-", *IMAGE_FLAGS, input=shown) == result


def test_a_point_reaches_the_service_and_the_client_as_the_contract_says(stack, client, manifest):
    groups = [
        group("args", "z", "--z=100%"),
        group("args", "a", "--a=$(HOME)"),
        group("env", "batch.size", "4"),
        group("resource", "memory", "256Mi"),
    ]
    changes = {
        "spec.tunableParameters": groups,
        "spec.requestTemplate": "%s $$ %d",
        f"{SERVER}.args": ["--port=$(TRIMTAB_PORT)"],
        f"{SERVER}.volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
        f"{CLIENT}.command": ["python3"],
        f"{CLIENT}.args": ["a-file-in-the-image.py"],
    }
    experiment = run(client, manifest(changes))
    (trial,) = experiment.trials
    service, seen = facts_of(client, trial).values()
    port = service["env"]["TRIMTAB_PORT"]
    assert service["args"] == [f"--port={port}", "--a=$(HOME)", "--z=100%"]
    assert (service["env"]["BATCH_SIZE"], service["env"]["CUDA_VISIBLE_DEVICES"]) == ("4", "")
    expected = {
        "RequestTemplate": "%s $$ %d",
        "ServiceName": f"127.0.0.1:{port}",
        "TrialName": trial.name.partition("/")[2],
        "Namespace": "test",
        "DBNamespace": "morphling-system",
        "DBPort": stack.address("optimizer-service", "results").rpartition(":")[2],
        "BATCH_SIZE": "4",
        "MEMORY": "256Mi",
        "Z": "--z=100%",
    }
    assert (seen["args"], {name: seen["env"][name] for name in expected}) == ([], expected)
    assert any("volume cache" in note for note in trial.notes)


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({f"{SERVER}.env": variables(FAULT="crash")}, "ServiceCrashed", "no such model"),
        ({f"{SERVER}.env": variables(FAULT="dies")}, "ServiceCrashed", "status 4"),
        (
            {f"{SERVER}.env": variables(FAULT="deaf"), "spec.serviceProgressDeadline": 1},
            "ProgressDeadlineExceeded",
            "TRIMTAB_PORT",
        ),
        (
            {
                f"{SERVER}.env": variables(FAULT="hog"),
                f"{SERVER}.resources": {"limits": {"memory": "100Mi"}},
            },
            "OOMKilled",
            "the service used",
        ),
        ({f"{CLIENT}.env": variables(FAULT="silent")}, "MetricMissing", "no qps"),
        ({f"{CLIENT}.env": variables(METRIC="rps")}, "MetricMissing", "only p99_ms, rps"),
        ({f"{CLIENT}.env": variables(FAULT="nan")}, "MetricInvalid", "qps=nan"),
        ({f"{CLIENT}.env": variables(FAULT="flaky")}, "Error", "try again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_trial_ends_with_its_reason(client, manifest, changes, reason, words):
    experiment = run(client, manifest({**ONE_TRIAL, **changes}))
    (trial,) = experiment.trials
    assert (experiment.state, experiment.best, trial.reason) == ("failed", None, reason)
    assert words in trial.message
    assert "completionTime" in client.resource(trial.name)["status"]


def test_init_containers_a_readiness_probe_and_retries(client, manifest):
    init = {"name": "fetch", "command": ["sh", "-c", "echo fetched"]}
    changes = {
        "spec.servicePodTemplate.template.spec.initContainers": [init],
        f"{SERVER}.env": variables(READY_AFTER=3),
        f"{SERVER}.readinessProbe": {"httpGet": {"path": "/ready", "port": 8500}},
        f"{CLIENT}.env": variables(FAULT="flaky"),
        "spec.clientTemplate.spec.backoffLimit": 1,
    }
    (trial,) = run(client, manifest({**ONE_TRIAL, **changes})).trials
    log = b"".join(client.trial_log(trial.name)).decode()
    assert trial.state == "succeeded"
    assert log.startswith("[fetch] fetched\n[server] serving\n[client] try again\n")


@pytest.fixture
def port():
    """Stays bound, so no other test is given it. A server that reuses addresses can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_a_service_may_listen_on_the_port_that_it_declares(client, manifest, port):
    changes = {
        f"{SERVER}.env": variables(FIXED_PORT=port),
        f"{SERVER}.ports": [{"containerPort": port}],
    }
    experiment = run(client, manifest({**ONE_TRIAL, **changes}))
    assert experiment.state == "succeeded"
    assert any(f"listens on port {port}" in note for note in experiment.notes)


def test_a_trial_runs_alone(stack, client, manifest, name):
    point = [{"name": "BATCH_SIZE", "value": 3, "category": "env"}]
    search = dict.fromkeys(["spec.tunableParameters", "spec.algorithm", "spec.maxNumTrials"])
    run(client, manifest({**search, "kind": "Trial", "spec.samplingResult": point}))
    result = client.resource(name)["status"]["trialResult"]
    assert result["objectiveMetricsObserved"][0] == {"name": "qps", "value": "30"}
    assert stack.json("get", "trial", name)["state"] == "succeeded"
    stack.cli("delete", "trial", name)
    with pytest.raises(NotFoundError):
        client.trial(name)


def test_an_llm_service_version_runs_its_experiment(stack, client, manifest, name):
    spec = {"version": "v1", "modelName": "phi", "creationTime": "2024-10-01"}
    spec["associatedExperimentSpec"] = manifest(ONE_TRIAL)["spec"]
    run(client, manifest({"kind": "LLMServiceVersion", "spec": spec}))
    status = client.resource(name)["status"]
    assert status["testCompletionTime"] == status["associatedExperimentStatus"]["completionTime"]
    assert status["associatedExperimentStatus"]["trialsSucceeded"] == 1
    assert name in stack.cli("get", "llmserviceversions").stdout


def test_applying_again_changes_only_budgets(client, manifest):
    once = {"spec.trimtab": {"confirmations": 0}}
    first = run(client, manifest({**once, **ONE_TRIAL}))
    second = run(client, manifest({**once, "spec.maxNumTrials": 2}))
    assert (len(second.trials), second.trials[0]) == (2, first.trials[0])
    with pytest.raises(AlreadyExistsError, match="only its budgets may change"):
        run(client, manifest({**once, f"{SERVER}.args": ["new"]}))


def test_applying_again_lifts_a_budget_that_the_manifest_no_longer_has(client, manifest, name):
    def with_budgets(**budgets):
        faulty = {f"{CLIENT}.env": variables(FAULT="nan"), "spec.maxNumTrials": 2}
        return manifest({**faulty, "spec.trimtab": budgets})

    assert run(client, with_budgets(maxFailures=0, timeout="1h")).reason == "TooManyFailures"
    again = run(client, with_budgets(timeout="2h"))
    assert (again.reason, len(again.trials)) == ("NoTrialSucceeded", 2)
    assert client.resource(name)["spec"]["trimtab"] == {"timeout": "2h"}


def test_a_file_is_refused_whole_if_one_manifest_cannot_run(client, manifest, name):
    with pytest.raises(InvalidInputError, match="--image 'example/server:v1=COMMAND'"):
        run(client, manifest(), images={})
    large = {
        "metadata.name": "large",
        "spec.tunableParameters": [group("resource", "cpu", 1, 9999)],
    }
    with pytest.raises(InvalidInputError, match=r"9999 cores.*--oversubscribe"):
        run(client, [manifest(), manifest(large)])
    with pytest.raises(NotFoundError):
        client.experiment(name)


async def test_a_result_is_accepted_only_while_its_trial_runs(stack, client, manifest, tmp_path):
    waiting = f"sh -c 'while [ ! -e {tmp_path}/go ]; do sleep 0.05; done'"
    images = {**IMAGES, "example/client": waiting}
    name = run(client, manifest(ONE_TRIAL), images=images, wait=False).name
    wait_for(lambda: client.experiment(name).counts.running)
    trial = client.experiment(name).trials[0].name.partition("/")[2]
    host, port = stack.address("optimizer-service", "results").split(":")

    async def save(trial, value):
        try:
            await db.save_result(
                storage.SaveResultRequest("test", trial, [storage.KeyValue("qps", value)])
            )
        except GRPCError as error:
            return error.status
        return Status.OK

    async with Channel(host, int(port), codec=Codec()) as channel:
        db = storage.DbStub(channel)
        assert [await save(trial, "1"), await save(trial, "2")] == [Status.OK] * 2
        (tmp_path / "go").touch()
        assert client.wait_for_experiment(name).best.metrics == {"qps": 2}
        assert await save(trial, "3") == Status.FAILED_PRECONDITION
        assert await save("unknown", "3") == Status.NOT_FOUND
        reply = await db.get_result(storage.GetResultRequest("test", trial))
    assert reply.results == [storage.KeyValue("qps", "2")]
