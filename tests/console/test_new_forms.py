"""A form that says "New" changes nothing that exists."""

from tests.manifests.cpe.manifests import benchmark, operator
from tests.manifests.morphling.manifests import changed, dumped
from tests.optimizer.tuning.morphling import stand_ins


def refused(admin, *documents, **fields):
    answer = admin.post("/apply", manifests=b"---\n".join(documents).decode(), **fields).json
    return answer.get("field") == "manifests" and "exists; choose another name" in answer["error"]


def test_a_benchmark_or_its_operator_is_not_rewritten(client, admin, name):
    (before,) = client.apply(operator(name) + b"---\n" + benchmark(name), wait=True)
    assert refused(admin, benchmark(f"{name}-new"), benchmark(name, "echo score=2"))
    assert refused(admin, operator(name, adaptor="mpi"))
    assert client.experiment(name).spec == before.spec
    assert client.benchmark_operator(name).adaptor == "default"
    assert not refused(admin, operator(name), benchmark(f"{name}-new"))
    assert client.wait_for_experiment(f"{name}-new").state == "succeeded"


def test_an_experiments_budgets_are_not_rewritten(client, admin, name):
    namespace, _, short = name.partition("/")
    fields = {"metadata.name": short, "metadata.namespace": namespace}
    images = f"example/server={stand_ins.SERVICE}\nexample/client={stand_ins.CLIENT}"
    for trials in (1, 2):
        manifest = dumped(changed(fields | {"spec.maxNumTrials": trials}))
        assert refused(admin, manifest, images=images) == (trials == 2)
    assert client.stop_experiment(name).spec.max_trials == 1
