"""What the Kubernetes runner decides without a cluster. tests/k8s has the rest."""

import pytest

from tests.optimizer.controller.finished import finished_benchmark
from trimtab.errors import InvalidInputError
from trimtab_manifests.cpe.jobs import workload_of
from trimtab_optimizer.runners.kubernetes.objects import check_workload
from trimtab_optimizer.runners.kubernetes.pod_logs import ContainerLog
from trimtab_optimizer.runners.kubernetes.tuner import selector_text
from trimtab_protos.trimtab.optimizer.v1 import Caller


@pytest.mark.parametrize(("name", "cure"), [("n" * 50, "shorten it by"), ("Caps", "lower-case")])
def test_a_name_that_kubernetes_would_refuse_is_refused_first(name, cure):
    manifest, experiment, (trial,) = finished_benchmark(name, 1)
    with pytest.raises(InvalidInputError, match=cure):
        check_workload(workload_of(manifest, experiment, trial, Caller()), ["Job.batch"])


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
