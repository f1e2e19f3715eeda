"""Which of NVML's readings count toward a rank's steps."""

from types import SimpleNamespace

from trimtab import signals
from trimtab.uplink import gpus
from trimtab_core.usage.gpus import GpuReading


def test_start_up_saves_and_the_time_after_the_last_step_are_left_out(monkeypatch):
    counted = []
    profile = SimpleNamespace(count=lambda signal, value: counted.append((signal, value)))
    clock = iter(range(100))
    monkeypatch.setattr(gpus, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    watch = gpus.GpuWatch(1, profile)

    def second(phase, steps, busy):
        readings = [GpuReading("idle", 0, 0.0, busy_with_others=1), GpuReading("own", 0, busy)]
        monkeypatch.setattr(gpus, "read_gpus", lambda pids, uuids: readings)
        watch.read()
        piece = {"steps": steps, "spent_ns": {phase: 10**9}}
        watch.take({"slices": [piece] * bool(steps), "open_slice": None if steps else piece})

    for phase, steps, busy in [
        *[("", 0, 0.0), ("step", 1, 0.1), ("step", 9, 0.2)],
        *[("step", 9, 0.91), ("step", 0, 0.92), ("step", 1, 0.5)],
        *[("checkpoint", 0, 0.0), ("checkpoint", 0, 0.0), ("step", 9, 0.3), ("step", 9, 0.93)],
        *[("", 0, 0.0), ("", 0, 0.0)],
    ]:
        second(phase, steps, busy)
    assert [value for signal, value in counted if signal == signals.GPU_BUSY] == [0.91, 1.42, 0.93]
    assert not any(value for signal, value in counted if signal == signals.GPU_TAKEN)
