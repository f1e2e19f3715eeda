"""Where the marks of charts go."""

from hypothesis import given
from hypothesis import strategies as st

from trimtab_present.charts import job as job_charts
from trimtab_present.charts.experiment import Search
from trimtab_present.charts.plot import clock_axis
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.optimizer import v1 as optimizer


def test_a_slowdown_is_marked_at_its_steps_and_a_first_step_flattens_nothing():
    means = [60.0] + [0.1] * 49 + [0.3] * 25 + [0.1] * 25
    slowdown = collector.Diagnosis(
        first_step=200, last_step=299, usual_step_seconds=0.1, step_seconds=0.3
    )
    plot = job_charts.step_time(collector.Curve(0, 4, means, means), [slowdown])
    assert [band[:3] for band in plot.bands] == [(0.5, 0.75, "3.0\N{MULTIPLICATION SIGN}")]
    assert plot.y.high < 2


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=12))
def test_any_results_are_drawn_inside_their_charts(values):
    spec = optimizer.ExperimentSpec(
        [optimizer.Parameter("a", low="0", high="1", log=True)],
        [optimizer.Objective("y")],
        [optimizer.Limit("z", "<=", 0)],
    )
    trials = [
        optimizer.Trial(
            f"t{n}", "", n, "succeeded", values={"a": str(y)}, metrics={"y": y, "z": -y}
        )
        for n, y in enumerate(values, 1)
    ]
    search = Search(optimizer.Experiment(spec=spec, trials=trials), spec)
    for plot in (search.progress(), search.trade_off()):
        assert len(plot.dots) == len(values)
        assert all(0 <= dot.x <= 1 and 0 <= dot.y <= 1 for dot in plot.dots)
    assert not any("nan" in line.path for line in search.parallel({}).lines)


def test_round_times_on_an_axis_have_no_remainder():
    assert [tick.label for tick in clock_axis(7200).ticks] == [
        "0",
        "30 min",
        "1 h",
        "1 h 30 min",
        "2 h",
    ]
