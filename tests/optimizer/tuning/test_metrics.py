import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.parsers.samples import SAMPLES
from trimtab_optimizer.engine.runner import TrialFailedError, Usage
from trimtab_optimizer.tuning.decisions.metrics import MedianStopper, MetricReader, SearchUnits
from trimtab_protos.trimtab.optimizer.v1 import Command, ExperimentSpec, Limit, Objective, Trial

QPS = Objective("qps", maximize=True)


def metrics_of(output, saved=None, objective=QPS):
    spec = ExperimentSpec(objectives=[objective])
    reader = MetricReader(spec, Trial(), SearchUnits(spec, []))
    reader.read(output)
    return reader.metrics(saved or {}, Usage(seconds=3))


@pytest.mark.parametrize(
    "output",
    [
        b"qps=12.5\r\n",
        b"qps=1\nqps=nan\nqps=12.5\n",
        b"INFO done: qps = 12.5, took a while\n",
        b"\x1b[1mqps\x1b[0m=\x1b[32m12.5\x1b[0m\n",
        b"qps=1.25e1\n--qps=3 max_qps=x a.qps=y\n",
        b"\xff\xfe (qps=12.5)\n",
        b"It reached qps=12.5.\n",
        b"mode=fast,qps=+12.5;\n",
        b"note= qps=12.5\n",
        b"qps=12.5\nif qps==3:\n",
    ],
)
def test_the_last_value_printed_counts(output):
    assert metrics_of(output) == {"qps": 12.5}


@pytest.mark.parametrize("value", ["nan", "inf", "-Infinity", "1e999", "3/4", "0x1f", "None"])
def test_a_value_that_is_no_finite_number_fails_the_trial(value):
    with pytest.raises(TrialFailedError, match=f"qps={value}") as raised:
        metrics_of(f"qps=1\nqps={value}\n".encode())
    assert raised.value.reason == "MetricInvalid"


def test_a_missing_metric_names_those_that_were_printed():
    with pytest.raises(TrialFailedError, match="no qps=NUMBER, only QPS"):
        metrics_of(b"QPS=4\n")


def test_a_saved_result_replaces_the_output():
    assert metrics_of(b"qps=1 other=2\n", {"qps": "5"}) == {"qps": 5}


def test_the_time_taken_can_be_the_objective():
    assert metrics_of(b"", objective=Objective("wall_seconds")) == {"wall_seconds": 3}


def test_a_flood_of_names_does_not_crowd_out_the_objective():
    metrics = metrics_of("".join(f"m{n}=1\n" for n in range(1000)).encode() + b"qps=2\n")
    assert metrics["qps"] == 2
    assert len(metrics) < 100


@given(st.binary() | st.text("qps=1.e-, \n").map(str.encode))
def test_any_output_gives_metrics_or_a_reason(output):
    try:
        assert "qps" in metrics_of(output)
    except TrialFailedError as error:
        assert error.reason in ("MetricMissing", "MetricInvalid")  # noqa: PT017


def test_only_a_trial_below_the_median_is_stopped_and_never_at_its_end():
    others = [Trial(state="succeeded", curve=[n, n + 1, n + 2]) for n in (1, 5, 9)]

    def stops(values):
        stopper = MedianStopper(QPS, Trial(), others)
        return [stopper.report(value) is not None for value in values]

    assert stops([0, 5]) == [False, True]
    assert stops([0, 6, 0]) == [False, False, False]


def test_a_long_curve_stays_short():
    trial = Trial()
    stopper = MedianStopper(QPS, trial, [])
    for step in range(100_000):
        stopper.report(step)
    assert len(trial.curve) < 120


def test_what_job_log_gave_counts_before_anything_that_is_printed():
    spec = ExperimentSpec(objectives=[QPS])
    reader = MetricReader(spec, Trial(), SearchUnits(spec, []))
    reader.read(b'qps=1 loss=3\ntrimtab-metrics: {"qps": 12.5, "p99_ms": 1e-05}\nqps=2\n')
    reader.read(b"qps=4 loss=5\n")
    found = reader.metrics({}, Usage(seconds=3))
    assert (found["qps"], found["p99_ms"], found["loss"]) == (12.5, 1e-05, 5)


def measure(spec, output, units=None):
    trial = Trial()
    reader = MetricReader(spec, trial, units or SearchUnits(spec, []))
    reader.read(output.encode())
    trial.metrics = reader.metrics({}, Usage(seconds=3))
    return trial


def test_a_metric_stays_in_its_first_unit_after_a_restart_too():
    spec = ExperimentSpec(objectives=[Objective("wait")])
    first = measure(spec, "wait=640 ms\n")
    second = measure(spec, "wait=1m3s\n", SearchUnits(spec, [first]))
    assert (first.metrics, second.metrics) == ({"wait": 640}, {"wait": 63_000})
    assert second.units == {"wait": "ms"}


@pytest.mark.parametrize(
    ("later", "limits"), [("3", []), ("3 it/s", []), ("3 s", [Limit("wait", "<", 700)])]
)
def test_figures_whose_units_leave_a_doubt_are_refused(later, limits):
    spec = ExperimentSpec(objectives=[Objective("wait")], limits=limits)
    units = SearchUnits(spec, [measure(spec, "wait=640 ms\n")])
    with pytest.raises(TrialFailedError, match="but earlier in ms") as raised:
        measure(spec, f"wait={later}\n", units)
    assert raised.value.reason == "UnitsDiffer"


def test_a_parser_gives_the_metrics_and_job_log_still_comes_first():
    objectives = [Objective("Gflops"), Objective("Time")]
    spec = ExperimentSpec(objectives=objectives, command=Command(parser="linpack"))
    trial = measure(spec, SAMPLES["linpack"][0] + 'Gflops=1\ntrimtab-metrics: {"Time": 7}\n')
    assert trial.metrics == {"Gflops": 194.4, "Time": 7}
    assert "best of 2 rows" in trial.notes[0]


@pytest.mark.parametrize("parser", ["", "coremark"])
def test_a_run_that_its_tool_rejects_fails_whatever_is_measured(parser):
    spec = ExperimentSpec(objectives=[Objective("wall_seconds")], command=Command(parser=parser))
    with pytest.raises(TrialFailedError, match="list crc") as raised:
        measure(spec, "[0]ERROR! list crc 0x1 - should be 0x2\nIterations/Sec : 9.0\n")
    assert raised.value.reason == "RunInvalid"
