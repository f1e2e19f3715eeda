import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import sizing as benchmark
from tests.support.brain import GIB, MIB
from trimtab.errors import InvalidInputError
from trimtab_brain.advice.sizing import Peak, size_cpu, size_memory


def runs(*sizes):
    """One after another, in GiB. A tuple is (size, finished, killed)."""
    shaped = (size if isinstance(size, tuple) else (size,) for size in sizes)
    return [Peak(size * GIB, at, at + 0.5, *rest) for at, (size, *rest) in enumerate(shaped)]


def advised(*sizes):
    return size_memory(runs(*sizes)).amount / GIB


def killed(size):
    return (size, False, True)


def test_the_margin_narrows_as_history_grows():
    one, few, many = (advised(*[10] * count) for count in (1, 4, 40))
    assert 13.5 > one > few > many > 11
    assert many < 11.2


def test_varied_peaks_get_more_than_steady_ones():
    assert advised(*[10, 5, 9, 4, 10] * 4) > 1.08 * advised(*[10] * 20)


def test_a_rising_trend_is_followed():
    sizes = [10 * 1.3**run for run in range(6)]
    assert advised(*sizes[:-1]) > 1.1 * sizes[-1]
    assert advised(*sizes[:-1]) > advised(sizes[3], sizes[0], sizes[4], sizes[2], sizes[1])


def test_a_falling_trend_is_followed():
    assert 5 * 1.1 < advised(12, 11, 10, 9, 8, 7, 6, 5) < 8


def test_an_outlier_counts_while_recent_and_then_fades():
    assert advised(2, 2, 20, *[2] * 5) > 22
    assert advised(2, 2, 20, *[2] * 20) < 8
    assert advised(2, 2, 20, *[2] * 50) < 2.4


def test_a_level_that_the_job_has_left_fades_but_a_repeated_spike_stays():
    assert advised(*[20] * 20, *[2] * 40) < 3
    assert advised(*[2, 2, 2, 2, 20] * 3, *[2] * 30) > 22


def test_a_batch_of_parallel_runs_does_not_age_an_outlier():
    batch = [Peak(2 * GIB, 10, 20 + number) for number in range(100)]
    assert size_memory([Peak(20 * GIB, 0, 1), *batch]).amount > 22 * GIB


def test_failed_runs_neither_lower_the_advice_nor_age_a_peak():
    assert advised(10, *[(0.01, False)] * 60) == advised(10)


def test_an_oom_doubles_until_a_later_run_shows_the_need():
    assert advised(3, 3, killed(8)) == 16
    assert advised(3, 3, killed(8), killed(8)) == 16
    assert advised(3, 3, killed(8), killed(16)) == 32
    assert 9.9 < advised(8, 8, killed(8), 9) < 12
    assert advised(3, killed(8), *[3] * 60) < 4


@given(
    st.lists(
        st.tuples(st.floats(0.001, 1000), st.booleans(), st.booleans()).map(
            lambda run: (round(run[0], 4), run[1], run[2] and not run[1])
        ),
        min_size=1,
        max_size=40,
    )
)
def test_advice_is_explained_and_above_the_latest_peak(history):
    size = size_memory(runs(*history))
    assert size.amount >= max(256 * MIB, history[-1][0] * GIB * 1.1)
    assert size.amount % MIB == 0
    assert size.reasons


def test_cpu_ignores_a_rare_high_run_follows_a_rise_and_is_never_zero():
    assert size_cpu([2] * 10 + [16] + [2] * 9).amount == 2.3
    assert size_cpu([2] * 18 + [8, 8]).amount > 8
    assert size_cpu([0]).amount == 0.1


TABLE = """workflow,task,submit_s,end_s,runtime_s,mem_request_mib,mem_peak_mib
w,a,0,10,3600,4096,1024
w,a,10,20,3600,4096,1024
w,a,21,30,3600,4096,2048
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_replay_matches_a_case_worked_by_hand(tmp_path, encoding):
    file = tmp_path / "tasks.csv"
    file.write_bytes(TABLE.replace("\n", "\r\n").encode(encoding))
    score = benchmark.replay(benchmark.read_tasks(file))["max x 1.5"]
    # Two cold tasks waste 3 each. The third dies with 1.5 GiB, and then has 1 to spare of 3.
    assert score == benchmark.Score(waste_gib_hours=8.5, warm_waste_gib_hours=2.5, oom_tasks=1)


def test_the_replay_names_a_bad_line(tmp_path):
    file = tmp_path / "tasks.csv"
    file.write_text(TABLE + "w,a,1,2,3,0,much\n")
    with pytest.raises(InvalidInputError, match="line 5"):
        benchmark.read_tasks(file)
