"""What the Kubernetes runner decides without a cluster. tests/k8s has the rest."""

import json

import pytest

from tests.manifests.cpe.manifests import benchmark, items
from trimtab.errors import AccessDeniedError, InvalidInputError
from trimtab_experiments.states import new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.jobs import workload_of
from trimtab_manifests.cpe.manifest import spec_for
from trimtab_optimizer.benchmarks.decisions import changes
from trimtab_optimizer.benchmarks.decisions.job_queue import JobQueue
from trimtab_optimizer.controller import status
from trimtab_optimizer.controller.helm import read_chart
from trimtab_optimizer.controller.sources import check_source
from trimtab_optimizer.runners.kubernetes.objects import check_workload
from trimtab_optimizer.runners.kubernetes.pod_logs import ContainerLog
from trimtab_optimizer.runners.kubernetes.tuner import selector_text
from trimtab_protos.trimtab.optimizer.v1 import Benchmark, Caller, Reading


def finished_benchmark(name, size):
    iteration = {"configurations": items(n=range(size))}
    (manifest,) = Bundle.read(benchmark(name, iteration=iteration)).benchmarks
    experiment = new_experiment(manifest.name, "Benchmark", "", spec_for(manifest))
    experiment.benchmark = Benchmark(job_api_version="batch/v1", job_kind="Job", adaptor="default")
    changes.add_builds(experiment, ["init"])
    agenda, trials = JobQueue(manifest, experiment, []), []
    while trial := agenda.take(trials):
        trial.state, value = "succeeded", -float(trial.values["n"])
        trial.benchmark.reading = Reading("score", value, json.dumps({"series": [value] * 1000}))
        trials.append(trial)
    return manifest, experiment, trials


@pytest.mark.parametrize(("size", "results"), [(3, 3), (100, 100), (1000, 125)])
def test_a_status_stays_small_and_keeps_the_counts_and_the_best(size, results):
    _, experiment, trials = finished_benchmark("large", size)
    shown = status.status_of(experiment, trials)
    assert len(json.dumps(shown)) <= status.MAX_STATUS_BYTES
    assert shown["jobCompleted"] == f"{size}/{size}"
    assert [best["configurations"] for best in shown["bestResults"]] == [{"n": "0"}]
    assert len(shown["results"]) == results
    is_whole = "parseResult" in shown["results"][0]["repetitions"][0]
    assert is_whole == ("truncated" not in shown) == (size == 3)


@pytest.mark.parametrize(("name", "cure"), [("n" * 50, "shorten it by"), ("Caps", "lower-case")])
def test_a_name_that_kubernetes_would_refuse_is_refused_first(name, cure):
    manifest, experiment, (trial,) = finished_benchmark(name, 1)
    with pytest.raises(InvalidInputError, match=cure):
        check_workload(workload_of(manifest, experiment, trial, Caller()), ["Job.batch"])


@pytest.mark.parametrize(
    "url",
    [
        "https://charts.test/team-b/x.yaml",
        "https://charts.test/team/../other/x.yaml",
        "https://charts.test/team/%2e%2e/x.yaml",
        "https://charts.test/team/..\\x.yaml",
        "http://charts.test/team/x.yaml",
        "https://files.test.other.test/x.yaml",
        "https://files.test:8443/x.yaml",
        "https://files.test:secret@other.test/x.yaml",
        "https://files.test/x.yaml\n",
    ],
)
def test_a_url_must_be_plainly_under_an_allowed_source(url):
    allowed = ["https://charts.test/team", "https://files.test/"]
    for good in ("https://charts.test/team", "https://files.test/a/b.yaml"):
        check_source(good, allowed)
    with pytest.raises(AccessDeniedError) as refusal:
        check_source(url, allowed)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("field", ["entity", "release"])
@pytest.mark.parametrize("text", ["--post-renderer=x", "../x"])
def test_no_name_reaches_helm_as_a_flag_or_a_path(field, text):
    with pytest.raises(InvalidInputError, match=field):
        read_chart({"entity": "a", "release": "b", "url": "https://a.test", field: text}, "ns")


def test_a_label_selector_is_written_as_the_api_takes_it():
    expressions = [
        {"key": "zone", "operator": "NotIn", "values": ["a", "b"]},
        {"key": "spot", "operator": "DoesNotExist"},
    ]
    selector = {"matchLabels": {"type": "bx2"}, "matchExpressions": expressions}
    assert selector_text(selector) == "type=bx2,zone notin (a,b),!spot"


async def test_a_log_that_is_read_again_gives_each_line_once():
    """The lines of one write share a time, as with CRI-O, which the test cluster does not have."""
    early, late = b"2026-01-01T00:00:00.100000000Z ", b"2026-01-01T00:00:00.200000000Z "
    printed = early + b"a\n" + late + b"b\n" + late + b"b\n" + late + b"qps=12"
    lengths = iter([printed.index(b"b\n") + 2, len(printed)])

    class Api:
        async def stream(self, path, query):
            yield printed[: next(lengths)]

    heard = []
    log = ContainerLog(Api(), {"metadata": {"namespace": "n", "name": "p"}}, "c", heard.append)
    await log.finish()
    await log.finish()
    assert b"".join(heard) == b"a\nb\nb\nqps=12\n"
