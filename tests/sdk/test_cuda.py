"""The timer's logic against a stand-in for `torch.cuda`. This has no `synchronize` to call."""

from types import SimpleNamespace

from trimtab.probe.cuda import CudaTimer
from trimtab.probe.recorder import Recorder
from trimtab.probe.spans import FORWARD


class Device:
    """Work is queued in milliseconds, and happens only when the test lets `now` pass it."""

    def __init__(self):
        self.now = self.queued_until = 0.0
        self.capturing = False
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                assert not device.capturing
                self.at = device.now if stream == "idle" else device.queued_until

            def query(self):
                assert not device.capturing
                return self.at <= device.now

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return later.at - self.at

        self.cuda = SimpleNamespace(
            Event=Event,
            Stream=lambda: "idle",
            current_device=lambda: 0,
            is_current_stream_capturing=lambda: self.capturing,
        )


def test_spans_get_the_devices_times_once_it_has_caught_up():
    device, recorder = Device(), Recorder()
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


def test_a_graph_capture_is_left_alone_and_unfinished_spans_count_as_dropped():
    device, recorder = Device(), Recorder()
    timer = CudaTimer(recorder, device.cuda)
    with timer.span(FORWARD):
        device.queued_until += 1
    device.capturing = True
    with timer.span(FORWARD):
        timer.collect()
    device.capturing = False
    timer.close()
    assert (len(recorder.spans), recorder.dropped) == (0, 1)
