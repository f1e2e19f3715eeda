"""CUDA events, NCCL's collectives, graphs and the profiler, in real jobs."""

import json
import statistics

import pytest

from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError
from trimtab_analysis import diagnose_files


def trace_on(client, name):
    wait_for(lambda: client.trace_on(name).delivery == "applied", pause=1, ignoring=NotFoundError)


def traced(client, name, process, wanted):
    """The spans of a job that is traced until it has made twenty of the `wanted`."""
    trace_on(client, name)

    def enough():
        assert process.poll() is None
        spans = list(client.spans(name))
        return spans if sum(span.name == wanted for span in spans) >= 20 else None

    spans = wait_for(enough, pause=1)
    client.trace_off(name)
    return spans


def test_events_give_a_steps_time_on_the_device_and_not_its_launch(client, name, watched, gpus):
    with watched("timed") as process:
        measured = json.loads(process.stdout.readline())
        spans = traced(client, name, process, "backward")
    steps = [span for span in spans if span.name == "step"]
    assert {span.device for span in steps} == {gpus > 0}
    seconds = statistics.median(span.duration_ns for span in steps) / 1e9
    assert seconds == pytest.approx(measured, rel=0.25 if gpus else 10)


def test_every_form_of_collective_is_timed_on_the_device_and_none_warns(
    client, name, watched, gpus, capfd
):
    with watched("collectives", ranks=1 if gpus == 1 else 2) as process:
        assert process.stdout.readline() == "ready\n"
        spans = traced(client, name, process, "all_reduce")
    on_device = {span.name for span in spans if span.device and span.elements}
    assert on_device == ({"all_reduce", "all_to_all"} if gpus else set())
    errors = capfd.readouterr().err
    assert "failed" not in errors
    assert "Warning" not in errors


@pytest.mark.usefixtures("two_devices")
def test_a_sharded_jobs_overlapped_collectives_are_no_finding(client, name, watched, gpus):
    with watched("sharded", ranks=2) as process:
        assert process.stdout.readline() == "ready\n"
        spans = traced(client, name, process, "backward")
        causes = [each.cause for each in client.diagnose(name).findings]
    assert any(span.name.endswith("(overlapped)") for span in spans) == (gpus > 0)
    assert "communication" not in causes


@pytest.mark.usefixtures("real_gpu")
def test_a_graph_is_captured_while_traced_and_its_replays_are_steps(client, name, watched):
    with watched("graphed", "--on-hang", "kill") as process:
        assert process.stdout.readline() == "ready\n"
        trace_on(client, name)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "ready\n"
        traced(client, name, process, "step")
        assert "hang" not in [each.cause for each in client.diagnose(name).findings]


@pytest.mark.parametrize(("job", "is_starved"), [("healthy", False), ("starved", True)])
def test_a_captured_trace_splits_the_gpus_time(
    client, name, watched, gpus, tmp_path, job, is_starved
):
    with watched(job) as process:
        assert process.stdout.readline() == "ready\n"
        wait_for(lambda: next(iter(client.steps(name)), None), pause=1)
        capture = client.capture(name, tmp_path / "trace", steps=10)
    assert not capture.errors
    diagnosis = diagnose_files([tmp_path / "trace"])
    assert diagnosis.step_seconds > 0
    assert len(diagnosis.gpu_time) == (gpus > 0)
    for time in diagnosis.gpu_time:
        assert time.compute + time.exposed_communication + time.idle == pytest.approx(time.step)
        assert time.top_kernels
        assert ("gpu_idle" in [each.cause for each in diagnosis.findings]) == is_starved
