"""The timer's logic against a stand-in for `torch.cuda`. This has no `synchronize` to call."""

import sys
from types import SimpleNamespace

import pytest

from trimtab.probe import cuda
from trimtab.probe.cuda import CudaTimer
from trimtab.probe.recorder import Recorder
from trimtab.probe.spans import FORWARD, Label
from trimtab_core import switches

ALL_GATHER = Label(switches.COMMUNICATION, "all_gather")


class Device:
    """Work is queued in milliseconds, and happens only when the test lets `now` pass it."""

    def __init__(self):
        self.now = self.queued_until = 0.0
        self.capturing = False
        self.has_context = True
        self.stream = 0
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                assert device.has_context
                assert not device.capturing
                assert not cuda.graphs_in_capture
                self.at = device.now if stream == "idle" else device.queued_until

            def query(self):
                assert not device.capturing
                assert not cuda.graphs_in_capture
                return self.at <= device.now

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return later.at - self.at

        self.cuda = SimpleNamespace(
            Event=Event,
            current_device=lambda: 0,
            current_stream=lambda: SimpleNamespace(cuda_stream=self.stream),
            is_current_stream_capturing=lambda: self.capturing,
        )


@pytest.fixture
def device(monkeypatch):
    device = Device()
    native = SimpleNamespace(_cuda_hasPrimaryContext=lambda index: device.has_context)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=native))
    monkeypatch.setattr(cuda, "_stream_of_our_own", lambda _: "idle")
    return device


def test_spans_get_the_devices_times_once_it_has_caught_up(device):
    recorder = Recorder()
    timer = CudaTimer(recorder, device.cuda)
    for milliseconds in (30, 50):
        with timer.span(FORWARD):
            device.queued_until += milliseconds
    device.now = 40
    timer.collect()
    assert len(recorder.spans) == 1
    device.now = 80
    timer.collect()
    (label, _, first_start, first_length, _), (_, _, start, length, _) = recorder.spans
    assert label.device
    assert (first_length, start - first_start, length) == (30e6, 30e6, 50e6)


@pytest.mark.parametrize("is_on_this_stream", [True, False])
def test_a_graph_capture_is_left_alone_and_unfinished_spans_count_as_dropped(
    device, monkeypatch, is_on_this_stream
):
    recorder = Recorder()
    timer = CudaTimer(recorder, device.cuda)
    with timer.span(FORWARD):
        device.queued_until += 1
    with monkeypatch.context() as capture:
        capture.setattr(device, "capturing", is_on_this_stream)
        capture.setattr(cuda, "graphs_in_capture", set() if is_on_this_stream else {1})
        with timer.span(FORWARD):
            timer.collect()
    timer.close()
    assert (len(recorder.spans), recorder.dropped) == (0, 1)


def test_no_event_is_made_on_a_gpu_that_the_job_has_not_opened(device):
    device.has_context, recorder = False, Recorder()
    with CudaTimer(recorder, device.cuda).span(FORWARD):
        pass
    assert [label.device for label, *_ in recorder.spans] == [False]


def test_a_collective_off_the_steps_stream_is_marked_as_overlapped(device):
    recorder = Recorder()
    timer = CudaTimer(recorder, device.cuda)
    for device.stream, label in [(7, FORWARD), (7, ALL_GATHER), (9, ALL_GATHER)]:
        with timer.span(label):
            pass
    timer.collect()
    names = [label.name for label, *_ in recorder.spans]
    assert names == ["forward", "all_gather", "all_gather (overlapped)"]
