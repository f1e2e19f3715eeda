"""`tune` on a job that prints nothing and has no placeholder, and settings without a framework."""

import pytest

from tests.settings.jobs import LOOP, script, trial
from trimtab._client.measured import measure_trials
from trimtab.errors import InvalidInputError
from trimtab_core.terms import parse_parameter
from trimtab_protos.trimtab.optimizer import v1 as api

SLOW_UNTIL_FROZEN = """
import gc, time, trimtab
job = trimtab.init()
open("last.ckpt", "w").close()
while True:
    with job.step(work=4):
        time.sleep(0.001 if gc.get_freeze_count() else 0.2)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_search_applies_a_setting_and_measures_the_throughput(stack, tmp_path):
    flags = ["--param", "gc_freeze=false,true", "--steps", "8", "--confirm", "0"]
    result = stack.json("tune", *flags, "--", *script(SLOW_UNTIL_FROZEN)[:1], tmp_path / "train.py")
    assert result["state"] == "succeeded"
    assert str(result["best"]["values"]["gc_freeze"]).lower() == "true"
    assert result["best"]["metrics"]["steady_throughput"] > 4 / 0.2
    assert not (tmp_path / "last.ckpt").exists()


def spec(values, *words):
    parameters = [parse_parameter("threads", values)]
    return api.ExperimentSpec(parameters=parameters, command=api.Command(["train", *words]))


def test_a_parameter_is_a_setting_only_in_a_measured_search_whose_command_lacks_it():
    plain, own, applied = spec("1,2"), spec("1,2", "{threads}"), spec("1..4")
    for each, steps in ((plain, None), (own, 9), (applied, 9)):
        measure_trials(each, steps, unguarded=False)
    assert plain.command.words == ["train"]
    assert own.command.words[4:] == ["--steps=9", "--", "train", "{threads}"]
    assert applied.command.words[4:] == ["--steps=9", "--set=threads={threads}", "--", "train"]


@pytest.mark.parametrize(("values", "steps"), [("0,2", 9), ("1..4:0.5", 9), ("a,b", 9), ("1,2", 1)])
def test_bad_values_are_refused_before_any_trial(values, steps):
    with pytest.raises(InvalidInputError, match=r"^(param threads|steps): "):
        measure_trials(spec(values), steps, unguarded=False)


@pytest.mark.slow
def test_a_high_threshold_does_not_let_garbage_pile_up():
    garbage = LOOP.replace("time.sleep(0.002)", "cycle = [b'x' * 2**23]; cycle.append(cycle)")
    result = trial(script(garbage), 100, guard_files=False, gc_threshold="10000000")
    assert result.throughput, result.problem
    assert result.peak_memory_bytes < 50 * 2**23


@pytest.mark.slow
def test_a_setting_that_finds_nothing_to_change_spoils_the_trial():
    result = trial(script(LOOP), guard_files=False, num_workers="2")
    assert (result.throughput, result.problem) == (
        None,
        "The job has nothing for num_workers to change.",
    )
