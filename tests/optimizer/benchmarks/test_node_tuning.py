import sys
from pathlib import Path

import pytest

from tests.manifests.cpe.manifests import benchmark
from tests.optimizer.benchmarks.servers import own_optimizer
from trimtab.errors import InvalidInputError
from trimtab_manifests.cpe.profiles import SearchSpace
from trimtab_optimizer.benchmarks.decisions import profile_search
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkJob, ProfileSearch, Reading


def searched(space, measure, **options):
    """The job at the end of its search, and the settings of each run."""
    job, tried = BenchmarkJob(search=ProfileSearch()), []
    while not job.search.is_over:
        # All that a search knows is in its stored record.
        job = BenchmarkJob.parse(bytes(job))
        profile_search.choose_next(job.search, space, seed=1, **options)
        tried.append(job.search.settings)
        value = measure(*map(float, job.search.settings.values()))
        reading = None if value is None else Reading("v", value)
        profile_search.record_run(job, reading)
    return job, tried


def test_a_profile_has_each_files_settings_in_its_section():
    files = {
        "sysctl.int": "\ufeffa=0,25,10\r\n\r\n",
        "sysctl.float": "f=0.5,1",
        "vm.set": "a=x y,z",
    }
    space = SearchSpace(files)
    assert space.space.size == 3 * 51 * 2
    assert space.profile_text({"sysctl/a": "20", "sysctl/f": "0.5", "vm/a": "x y"}).endswith(
        "include=openshift-default\n\n[sysctl]\nf=0.50\na=20\n\n[vm]\na=x y\n"
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"kernel.int": "a=1,2"}, "kernel.int: a search-space file is named"),
        ({"vm.int": "a=1,2\nb=5,1"}, "vm.int, line 2: min 5 exceeds max 1"),
        ({"vm.int": "a=1,2,0"}, "the step is 0"),
        ({"vm.int": "a=1,2.5"}, "in whole numbers"),
        ({"vm.float": "a=1,x"}, "'x' is not a number"),
        ({"vm.set": "a=" + ",".join(map(str, range(20)))}, "at most 19 values"),
        ({"vm.set": "a"}, "must be NAME=VALUE"),
        ({"vm.set": "a=1", "vm.int": "a=1,2"}, "a is given twice"),
        ({"vm.set": ""}, "has no parameter"),
    ],
)
def test_a_bad_search_space_is_refused_by_file_and_line(files, message):
    with pytest.raises(InvalidInputError, match=message):
        SearchSpace(files)


def test_the_search_learns_and_ends_with_a_run_of_the_best():
    space = SearchSpace({"sysctl.int": "a=0,100\nb=0,100"})
    job, tried = searched(
        space, lambda a, b: (a - 70) ** 2 + (b - 20) ** 2, minimize=True, most_rounds=25
    )
    assert (len(tried), len(job.search.rounds)) == (26, 25)
    assert tried[-1] == min(job.search.rounds, key=lambda each: each.value).settings
    # 45 of the 10,201 points are this good, so 25 random draws find one in a tenth of searches.
    assert job.reading.value <= 13


def test_a_small_space_is_spent_to_its_maximum_and_failed_rounds_are_passed_over():
    space = SearchSpace({"sysctl.int": "a=1,7"})
    job, tried = searched(space, lambda a: a if a > 2 else None, minimize=False, most_rounds=100)
    assert sorted(each["sysctl/a"] for each in tried) == [*"12345677"]
    assert job.reading.value == 7


def test_the_result_is_not_that_of_the_luckiest_round():
    values = iter([100, 130, 100, 101])
    space = SearchSpace({"sysctl.int": "a=1,3"})
    job, tried = searched(space, lambda _: next(values), minimize=False, most_rounds=100)
    assert (tried[-1], job.reading.value) == (tried[1], 101)


def test_a_job_that_never_works_is_given_up_after_the_random_rounds():
    space = SearchSpace({"sysctl.int": "a=1,100"})
    job, tried = searched(space, lambda a: None, minimize=False, most_rounds=100)
    assert (len(tried), job.reading) == (5, None)


def test_profiles_are_applied_around_each_run_by_the_services_tuner(stack, name, tmp_path):
    (tmp_path / "space").mkdir()
    (tmp_path / "space/sysctl.int").write_text("a=2,8")
    script = (
        f"cd {tmp_path}; a=`sed -n 's/^a=//p' profile || echo 0`; echo $a >> runs; echo score=$a"
    )
    values = ["default", "named", "missing", "auto-tuned"]
    nodes = {"location": ".template.spec.nodeSelector", "values": values}
    service = sys.executable, Path(__file__).with_name("tuning_service.py")
    settings = {"NODES": str(tmp_path), "TRIMTAB_SEARCH_SPACE_DIR": str(tmp_path / "space")}
    with own_optimizer(stack, service, **settings) as (client, _):
        file = benchmark(name, script, iteration={"nodeSelection": nodes})
        (ended,) = client.apply(file, wait=True)
        assert client.reparse(name).parsed == 3
        status = client.resource(name)["status"]
    assert ended.trials[2].reason == "ProfileNotApplied"
    runs = (tmp_path / "runs").read_text().split()
    assert (runs[:2], sorted(runs[2:-1]), runs[-1]) == (["0", "1"], [*"2345678"], "8")
    assert [len(each["repetitions"]) for each in status["results"]] == [1, 1, 1]
    (best,) = status["bestResults"]
    assert (best["configurations"]["profile"], best["performanceValue"]) == (values[-1], "8.000000")
    assert "[samples]\n7\n" in best["configurations"]["auto-tuned"]
    assert best["configurations"]["auto-tuned"].endswith("[sysctl]\na=8\n")
    assert not (tmp_path / "profile").exists()
