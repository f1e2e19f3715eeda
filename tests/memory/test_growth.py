"""Which shapes of memory are growth, and when that is said."""

import math

import pytest

from tests.memory.simulated import GIB, MIB, PID, growths_of, play, process
from trimtab_core.growth import watch as watch_module
from trimtab_core.growth.curve import Curve, Part, Point
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.limits import Limit, LimitKind, host_limit
from trimtab_core.growth.watch import GrowthWatch
from trimtab_core.slurm import memory_on_node

SEEDS = range(3)


@pytest.fixture(autouse=True)
def _machine_of_64_gib(monkeypatch):
    def limit(given, held):
        return Limit(given, LimitKind.GIVEN) if given else Limit(64 * GIB, LimitKind.MACHINE)

    monkeypatch.setattr(watch_module, "host_limit", limit)


# Each has its MiB a step.
LEAKS = {
    "steady": (lambda step: 2 * step, 2),
    "after a warm-up": (lambda step: 400 * min(step, 5) / 5 + 2 * step, 2),
    "with a jump": (lambda step: 2 * step + 500 * (step > 200), 2),
    "with spikes": (lambda step: 2 * step + 900 * (step % 100 > 90), 2),
    "under a sawtooth": (lambda step: 2 * step + 3 * (step % 40), 2),
    "from halfway": (lambda step: 3 * max(0, step - 300), 3),
    "after a cache": (lambda step: 20 * min(step, 100) + step, 1),
    "a block each epoch": (lambda step: 60 * (step // 60), 1),
    "a block in each of five epochs": (lambda step: 120 * ((step - 1) // 120), 1),
}
HARMLESS = {
    "flat": lambda step: 0,
    "warm-up": lambda step: 30 * min(step, 20),
    "a cache": lambda step: 5 * min(step, 160),
    "two jumps": lambda step: 300 * (step > 100) + 300 * (step > 250),
    "warm-up and two jumps": lambda step: 300 * sum(step > at for at in (2, 100, 200)),
    "a sawtooth": lambda step: 4 * (step % 150),
    "an allocator settling": lambda step: 60 * math.log(step),
    "a cache that is read at random": lambda step: 900 * (1 - math.exp(-step / 100)),
    "a trickle": lambda step: step / 20,
}


@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_leak_is_found_with_its_rate(name, seed):
    shape, rate = LEAKS[name]
    played = play(shape, 600, seed=seed)
    [growth] = played.final
    assert growth.bytes_per_step == pytest.approx(rate * MIB, rel=0.3)
    assert growth.bytes_per_hour == pytest.approx(36_000 * growth.bytes_per_step, rel=0.01)
    assert (growth.ranks, growth.in_workers, growth.on_gpu) == ([0], False, False)
    assert played.live


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_no_growth_is_never_accused(name, seed):
    played = play(HARMLESS[name], 590, seed=seed)
    assert (played.live, played.final) == ([], [])


@pytest.mark.parametrize("seed", range(10))
def test_activations_that_come_and_go_are_no_growth(seed):
    played = play(lambda step: 0, 120, step_seconds=1, scatter=2000, seed=seed)
    assert (played.live, played.final) == ([], [])


def test_a_fast_leak_is_told_before_its_limit_and_says_when():
    played = play(lambda step: 18 * step, 1000, limit=2 * GIB)
    step, warning = played.live[0]
    assert warning.limit == "--memory"
    steps_left = (2048 - 300) / 18 - step
    assert warning.seconds_to_limit == pytest.approx(steps_left / 10, abs=0.3)
    assert played.final[0].bytes_per_step == pytest.approx(18 * MIB, rel=0.05)


def test_a_leak_that_kills_within_two_seconds_is_still_a_finding():
    assert play(lambda step: 18 * step, 1000, step_seconds=0.04, limit=GIB).final


def test_a_slow_leak_shows_within_its_first_days():
    played = play(lambda step: step / 10, 10_000, step_seconds=60)
    assert played.live[0][0] < 2 * 24 * 60
    assert played.final[0].bytes_per_hour == pytest.approx(6 * MIB, rel=0.05)


def test_a_month_of_readings_takes_a_few_hundred_points_and_keeps_its_extremes():
    curve = Curve()
    for minute in range(30 * 24 * 60):
        curve.add(Point(60 * minute, 10 - 9 * (minute == 500), 10 + 9 * (minute == 900)))
    assert len(curve.points) < 400
    assert (min(p.low for p in curve.points), max(p.high for p in curve.points)) == (1, 19)


@pytest.mark.parametrize(
    "shape", [lambda step: 2 * min(step, 400), lambda step: 2000 * (1 - math.exp(-step / 400))]
)
def test_growth_that_levels_off_is_withdrawn(shape):
    played = play(shape, 800)
    assert played.live
    assert played.final == []


def test_the_first_epoch_may_fill_a_cache():
    assert not play(lambda step: 2 * min(step, 1000), 1500, epoch=1000).live
    assert 1000 < play(lambda step: 2 * step, 1500, epoch=1000).live[0][0] < 1400
    # It is told all the same if it will not fit.
    assert play(lambda step: 2 * step, 1500, epoch=1000, limit=2 * GIB).live[0][0] < 800


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_run_that_ends_within_its_first_epoch_is_told_of_its_growth(is_cut_short):
    [growth] = play(lambda step: 2 * step, 300, epoch=1000, is_cut_short=is_cut_short).final
    assert growth.in_first_epoch


def test_a_cache_that_was_cut_short_and_a_bounded_buffer_are_not_accused(tmp_path):
    (script := tmp_path / "train.py").write_text("def f(x): return kept.get(x)")
    for is_bounded in (False, True):
        watch = GrowthWatch()
        watch.add_holder(Part(0), Holder("kept", "", 9, False, False, is_bounded, [str(script)]))
        played = play(lambda step: 2 * step, 300, watch=watch, is_cut_short=not is_bounded)
        assert (played.live, played.final) == ([], [])


def test_a_secret_in_a_containers_name_is_masked(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "x7Qw91LmZ")
    watch = GrowthWatch()
    watch.add_holder(Part(0), Holder("Sessions.x7Qw91LmZ", "list", 9, False, False, False, []))
    assert play(lambda step: 2 * step, 300, watch=watch).final[0].holder.name == "Sessions.***"


@pytest.mark.parametrize(
    ("source", "is_told_live"),
    [
        ("def f(x):\n    kept.append(x)", True),
        ("def f(x):\n    if x not in kept:\n        kept[x] = 1", False),
        ("def f(x):\n    kept.append(x)\n    if len(kept) > 9999:\n        kept.pop(0)", False),
    ],
)
def test_what_the_source_does_with_the_holder_sets_the_wait(tmp_path, source, is_told_live):
    (script := tmp_path / "train.py").write_text(source)
    watch = GrowthWatch()
    watch.add_holder(Part(0), Holder("kept", "list", 9, False, False, False, [str(script)]))
    played = play(lambda step: 2 * step, 600, epoch=1000, watch=watch)
    assert bool(played.live) == is_told_live
    assert played.final[0].holder.function == "f"


def test_a_job_without_steps_is_judged_by_time_and_its_exit_ends_nothing():
    played = play(lambda step: 2 * step, 400, has_steps=False)
    assert played.live
    assert played.final[0].bytes_per_step == 0
    assert played.final[0].bytes_per_hour == pytest.approx(2 * MIB * 36_000, rel=0.15)


def test_the_rank_and_its_workers_are_told_apart():
    def processes(step):
        return {PID: process(100), 2: process(100), 3: process(100 + 2 * step, parent=2)}

    watch = GrowthWatch()
    watch.add_steps(2, 1, [])
    [growth] = play(lambda step: 2 * step, 400, watch=watch, processes=processes).final
    assert (growth.ranks, growth.in_workers) == ([1], True)


@pytest.mark.parametrize("pid", [PID, PID + 1])
def test_a_restart_of_the_steps_keeps_what_was_found(pid):
    watch = GrowthWatch()
    play(lambda step: 2 * step, 400, watch=watch)
    watch.add_steps(pid, 0, [(100.0, 1)])
    assert len(growths_of(watch)) == 1


@pytest.mark.parametrize(
    ("in_tensors", "is_growth"),
    [(None, True), (lambda step: 10 * step, True), (lambda step: 500, False)],
)
def test_a_gpu_is_judged_by_its_tensors_or_else_by_the_driver(in_tensors, is_growth):
    watch = GrowthWatch()
    for step in range(1, 60):
        watch.add_steps(PID, 3, [(step, step)])
        reserved = (1000 + 10 * step) * MIB
        watch.add_device(step, "GPU-1", 16 * GIB, {PID: reserved})
        if in_tensors:
            held = in_tensors(step) * MIB
            watch.add_allocator(step, 3, 16 * GIB, held, held + 1000 * MIB)
    found = [(g.on_gpu, g.ranks, g.limit, g.seconds_to_limit) for g in growths_of(watch)]
    assert (
        found == [(True, [3], "gpu", pytest.approx((16 * 1024 - 1590) / 10, rel=0.05))] * is_growth
    )


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 4096),
        ({"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}, 2048),
        ({"SLURM_MEM_PER_NODE": "0"}, 0),
        ({"SLURM_MEM_PER_NODE": "lots"}, 0),
    ],
)
def test_slurms_limit(variables, mebibytes):
    assert memory_on_node(variables) == mebibytes * MIB


def test_the_lowest_limit_is_the_one_named(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")
    assert host_limit(MIB, 0) == (MIB, LimitKind.GIVEN)
    assert host_limit(3 * MIB, 0) == (2 * MIB, LimitKind.SLURM)
    monkeypatch.delenv("SLURM_MEM_PER_NODE")
    assert host_limit(2**60, 0).kind in (LimitKind.CGROUP, LimitKind.MACHINE)
