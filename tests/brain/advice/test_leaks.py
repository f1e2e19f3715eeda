import pytest

from tests.support.brain import GIB
from trimtab_brain.advice.advisor import advise
from trimtab_brain.advice.history import Observation, RoleUse
from trimtab_protos.trimtab.brain.v1 import Caps


def run(number, state="succeeded", *, peak=GIB, leak=0, gpu_leak=0, seconds=100, command="a"):
    use = RoleUse(
        *("", 1, seconds, peak, 1.0, 1.0, peak),
        requested_memory_bytes=8 * GIB,
        memory_leak_bytes_per_hour=leak,
        gpu_memory_leak_bytes_per_hour=gpu_leak,
    )
    return Observation(f"r{number}", 1, 1, "job", state, 1000.0 * number, (use,), command=command)


def advice_after(*runs, command=""):
    return advise("a/b", runs, Caps(), command=command)


KILLED = run(2, "oom_killed", peak=8 * GIB, leak=5 * GIB)


@pytest.mark.parametrize(
    "runs",
    [
        [KILLED],
        [run(1), KILLED],
        [run(1, command="b"), KILLED],
        [KILLED, run(3, "failed")],
        [KILLED, run(3, seconds=2)],
        [KILLED, run(3, seconds=20, leak=5 * GIB)],
        [run(1), run(2, "running", leak=5 * GIB)],
    ],
)
def test_a_leak_that_no_run_has_outlived_gets_no_size(runs):
    advice = advice_after(*runs)
    assert (advice.leaks, advice.memory_bytes) == (True, None)
    assert advice.reasons[0].startswith("Memory leaks 5 GiB an hour. Mend the leak")
    assert not any(reason.startswith("Memory:") for reason in advice.reasons)


def test_a_leaking_success_is_sized_for_its_own_length_and_promises_no_saving():
    advice = advice_after(run(1, leak=GIB))
    assert advice.leaks
    assert advice.memory_bytes > GIB
    assert "holds only for a run of up to 1 min 40 s" in advice.reasons[0]
    assert advice.roles[0].saved_memory_bytes is None


@pytest.mark.parametrize("command", ["a", "b"])
def test_a_mended_job_is_sized_as_if_it_had_never_leaked(command):
    mended = run(3, command=command)
    advice = advice_after(KILLED, mended)
    assert (advice.leaks, advice.memory_bytes) == (False, advice_after(mended).memory_bytes)
    assert [each.leaked for each in advice.roles[0].evidence] == [False, True]


def test_another_commands_success_mends_nothing_for_this_one():
    assert advice_after(KILLED, run(3, command="b"), command="a").leaks


def test_a_leak_on_the_gpu_leaves_the_hosts_size():
    advice = advice_after(run(1), run(2, "failed", gpu_leak=GIB))
    assert (advice.leaks, advice.gpu_memory_bytes) == (True, None)
    assert advice.memory_bytes > GIB
