"""One job's search for its best node profile."""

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
