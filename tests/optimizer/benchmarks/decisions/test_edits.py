"""An edit outdates the jobs that it changes, and only those."""

import pytest

from tests.manifests.cpe.manifests import items, job_spec
from tests.optimizer.benchmarks.decisions.simulated import Simulated


def with_image(image, script="run"):
    return job_spec(script).replace("image: shell", f"image: {image}")


@pytest.mark.parametrize(
    ("edit", "means"),
    [
        ({"script": "other"}, [2, 2]),
        ({"script": 'run{{ if eq .c "b" }} --fast{{ end }}'}, [1, 2]),
        ({"benchmarkSpec": with_image("other")}, [2, 2]),
        ({"images": {"shell": "bash"}}, [2, 2]),
        ({"parserKey": "pairs:other"}, [2, 2]),
        ({"iteration": {"configurations": items(c="ab"), "sequential": True}}, [2, 2]),
        ({"iteration": {"configurations": items(c="bd")}}, [1, 2]),
        ({"iteration": {"configurations": items(renamed="ab")}}, [2, 2]),
        ({"iteration": {"iterations": items(c="ab")}}, [2]),
        ({"benchmarkSpec": f"# A comment\n{job_spec('run')}"}, [1, 1]),
        ({"images": {"unused": "bash"}, "interval": 5, "trimtab": {"jobTimeout": "2h"}}, [1, 1]),
    ],
)
@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_results_describe_the_manifest_that_was_applied_last(edit, means, is_of_first_release):
    bench = Simulated(script="run")
    bench.apply(1)
    for trial in bench.trials * is_of_first_release:
        trial.benchmark.definition = None
    bench.apply(2, **edit)
    assert list(bench.means().values()) == means
    assert bench.experiment.best.metrics == {"score": max(means)}
    # Nothing was lost: taking the edit back brings the first results back.
    assert bench.apply(3) == 0
    assert bench.means() == {"init c=a": 1, "init c=b": 1}


def test_a_build_is_not_judged_against_one_that_ran_something_else():
    bench = Simulated(script="run", repetition=2)
    bench.apply(100, "v1")
    bench.apply(200, "v2", script="half the work")
    assert list(bench.means()) == ["v2 c=a", "v2 c=b"]
    assert "earlier builds have no result" in bench.gate()
    assert "build v1 has no result" in bench.gate(baseline="v1")


def test_a_new_image_with_a_new_build_is_that_build():
    bench = Simulated(repetition=2)
    bench.apply(7, "v1", benchmarkSpec=with_image("app:wrong"))
    bench.apply(100, benchmarkSpec=with_image("app:1"))
    bench.apply(50, "v2", benchmarkSpec=with_image("app:2"))
    assert bench.means() == {"v1 c=a": 100, "v1 c=b": 100, "v2 c=a": 50, "v2 c=b": 50}
    assert "regression" in bench.gate()
