"""Two simulated runs, whose every function's time is known."""

import dataclasses
import json

import pytest

from tests.analysis.sampled import LOOP, Doing, in_lockstep, passes, profile
from trimtab import signals
from trimtab_analysis.diff import check_summary, diff_runs, read_summary, summarize, write_summary
from trimtab_collector.diff.step_times import as_profile
from trimtab_core.errors import InvalidInputError
from trimtab_core.frames import INTERPRETING
from trimtab_present import diffs
from trimtab_protos.trimtab.collector.v1 import Curve, RunTotals


def summary_of(*profiles, state="succeeded", **setup):
    found = summarize(profiles, RunTotals(state=state), setup)
    check_summary(found, "summary")
    return found


def run(step, steps=150, *, machine=1.0, **options):
    """`step` is what every step does, or a function of the step's number."""
    gauge = {signals.GAUGE: 8e-6 * machine, signals.GAUGES: 1} if machine else {}
    doings = step if callable(step) else lambda _: step
    return summary_of(profile(doings, steps, counts=gauge, **options))


def gated(old, new):
    return diff_runs(old, new, 0.1)


def named(diff):
    return [each.function for each in diff.changes]


def marked(**seconds):
    """A step with no phases, in which each function calls compiled code of its own."""
    return [
        Doing(each, "step", f"{LOOP} {name}:5 {'time.sleep' if name == 'fetch' else 'np.dot'}()")
        for name, each in seconds.items()
    ]


def norms(seconds):
    return Doing(seconds, "", f"{LOOP} log_norms:70 torch.linalg.norm()")


@pytest.mark.parametrize("machine", [0.5, 0.8, 1.0, 1.3, 2.0])
@pytest.mark.parametrize("is_gauged", [True, False])
def test_drift_is_set_apart_and_a_new_function_is_not(machine, is_gauged):
    old = run(passes(), machine=is_gauged)
    like = gated(old, run(passes(machine), machine=machine * is_gauged, seed=1))
    assert like.gate.passed
    assert like.changes == []
    assert like.interval[0] < machine < like.interval[1]
    assert like.shared_slowdown == pytest.approx(machine, rel=0.02)

    step = [*passes(machine), norms(0.02 * machine)]
    diff = gated(old, run(step, machine=machine * is_gauged, seed=2))
    assert not diff.gate.passed
    assert diff.rest_slowdown == pytest.approx(1.2, abs=0.03)
    first = diff.changes[0]
    assert (first.function, first.line, first.library_call) == (
        "log_norms",
        70,
        "torch.linalg.norm",
    )
    assert first.seconds_per_step == pytest.approx(0.02 * machine, rel=0.2)
    assert first.old_seconds_per_step == 0


def beside_a_neighbour(step, response, busy_share, seed):
    """For `busy_share` of the steps, the gauge is 1.4 times as slow. Each step is a slice."""

    def load(number):
        return 1.4 if number % 10 < 10 * busy_share else 1.0

    def doings(number):
        factor = load(number) ** response
        return [dataclasses.replace(each, seconds=each.seconds * factor) for each in step]

    counts = {
        signals.GAUGE: lambda number: 8e-6 * load(number),
        signals.GAUGES: 1,
        signals.TOP_SPEED: lambda number: 1 / (8e-6 * load(number)),
    }
    return summary_of(profile(doings, 22, counts=counts, seed=seed))


@pytest.mark.parametrize("response", [0.3, 1.0, 2.0])
def test_a_neighbour_on_the_core_accounts_for_what_the_job_is_seen_to_lose_by_it(response):
    old = beside_a_neighbour(marked(project=0.5), response, 0.1, seed=0)
    like = gated(old, beside_a_neighbour(marked(project=0.5), response, 0.6, seed=1))
    assert like.gate.passed
    assert like.machine_slowdown == pytest.approx(like.slowdown, rel=0.1)


def test_a_neighbour_hides_no_regression_in_code_that_it_hardly_slows():
    old = beside_a_neighbour(marked(project=0.5), 0.3, 0.1, seed=0)
    diff = gated(old, beside_a_neighbour(marked(project=0.6), 0.3, 0.6, seed=1))
    assert (diff.gate.passed, named(diff)) == (False, ["project"])


def test_an_optimizer_is_named_for_its_step_and_not_for_the_wrapper():
    tuning = Doing(0.05, "", f"{LOOP} tune:7 torch.optim.optimizer._use_grad torch.optim.SGD.step")
    first = gated(run(passes()), run([*passes(), tuning])).changes[0]
    assert first.library_call == "torch.optim.SGD.step"


def test_a_removed_function_is_a_gain_in_speed():
    diff = gated(run([*passes(), norms(0.08)]), run(passes(), seed=1))
    assert diff.gate.passed
    assert named(diff)[0] == "log_norms"
    assert diff.changes[0].seconds_per_step == pytest.approx(-0.08, rel=0.1)


@pytest.mark.parametrize("others", [{}, {"prepare": 0.005}])
def test_a_function_that_holds_all_or_most_of_the_time_is_told_from_the_machine(others):
    old = run(marked(multiply=0.095, **others))
    slower = marked(multiply=0.12, **others)
    regressed = gated(old, run(slower, seed=1))
    assert not regressed.gate.passed
    assert named(regressed)[0] == "multiply"
    assert gated(old, run(slower, machine=1.25, seed=1)).gate.passed


def test_a_sleep_does_not_drift():
    old = run(marked(fetch=0.04, multiply=0.06), 300)
    assert gated(old, run(marked(fetch=0.04, multiply=0.03), 400, machine=0.5)).gate.passed
    assert gated(old, run(marked(fetch=0.04, multiply=0.12), 200, machine=2)).gate.passed
    diff = gated(old, run(marked(fetch=0.06, multiply=0.036), 300, machine=0.6, seed=1))
    assert diff.slowdown < 1
    assert not diff.gate.passed
    assert named(diff) == ["fetch"]


def test_python_may_drift_further_than_matrix_code():
    def step(python, matrices):
        return [*passes(matrices), Doing(0.04 * python, "", f"{LOOP} decode:3", INTERPRETING)]

    assert gated(run(step(1, 1)), run(step(1.9, 1.35), machine=1.5)).gate.passed


def scheduled(summary, on_core, queued):
    summary.on_core_share, summary.queued_share = on_core, queued
    return summary


def test_the_kernel_times_a_sleep_more_closely_than_a_few_samples():
    old = scheduled(run(marked(fetch=0.008, multiply=0.032), 60), 0.8, 0)
    for seed in range(5):
        new = scheduled(run(marked(fetch=0.016, multiply=0.032), 50, seed=seed), 2 / 3, 0)
        first = gated(old, new).changes[0]
        assert first.function == "fetch"
        assert first.new_seconds_per_step == pytest.approx(0.016, rel=0.03)


def test_a_crowded_machine_fails_no_job_whose_other_threads_do_the_work():
    def step(dispatch, wait):
        return [Doing(dispatch, "step/forward", f"{LOOP} jit()"), Doing(wait, "step", LOOP)]

    old = scheduled(run(step(0.001, 0.03), 200), 0.06, 0.01)
    crowded = gated(old, scheduled(run(step(0.009, 0.09), 100), 0.02, 0.12))
    assert crowded.gate.passed
    assert "cannot rule out" in crowded.gate.reason
    assert not gated(old, scheduled(run(step(0.001, 0.09), 100), 0.02, 0.0033)).gate.passed


def test_accumulating_gradients_is_no_regression_of_the_passes():
    def step(batches, optimizer):
        return [
            *passes(batches)[:5],
            Doing(optimizer, "step/optimizer", f"{LOOP} torch.optim.step"),
        ]

    diff = gated(run(step(1, 0.15)), run(step(4, 0.15), 60, work=lambda _: 256))
    assert diff.slowdown < 0.6
    assert diff.gate.passed
    assert diff.rest_interval[1] <= 1
    slower = [*step(4, 0.15), norms(0.8)]
    assert not gated(run(step(1, 0.15)), run(slower, 60, work=lambda _: 256)).gate.passed


def test_a_slowdown_that_all_share_passes_and_is_shown_not_to_be_the_machine():
    diff = gated(run(passes()), run(passes(1.6), seed=1))
    assert diff.gate.passed
    assert diff.shared_slowdown == pytest.approx(1.6, rel=0.03)
    assert "does not count the +" in diff.gate.reason
    assert "does not account for it" in diffs.shared(diff)[-1]


def test_another_model_of_processor_is_no_regression_and_hides_no_new_function():
    def on(cpus, step, **options):
        found = run(step, **options)
        found.setup["CPUs"] = cpus
        return found

    old = on("2 x EPYC", marked(multiply=0.1))
    assert not gated(old, on("4 x EPYC", marked(multiply=0.125))).gate.passed
    assert gated(old, other := on("2 x Xeon", marked(multiply=0.125))).gate.passed
    assert "different models of CPU" in gated(old, other).notes[0]
    diff = gated(on("2 x EPYC", passes()), on("2 x Xeon", [*passes(1.3), norms(0.03)]))
    assert (diff.gate.passed, named(diff)) == (False, ["log_norms"])


def test_a_baseline_that_is_the_same_run_or_of_another_job_is_pointed_out():
    old, other = run(passes(), 40), run(passes(), 40)
    old.totals.job, old.totals.run_id, other.totals.job = "a/train", "1", "a/serve"
    assert "the same run" in gated(old, old).notes[0]
    assert "of the job a/train" in gated(old, other).notes[0]


def test_a_doubled_batch_is_no_slowdown():
    doubled = [
        each if "optimizer" in each.path or not each.path else passes(2)[n]
        for n, each in enumerate(passes())
    ]
    diff = gated(run(passes()), run(doubled, work=lambda _: 128))
    assert diff.slowdown == pytest.approx(0.95, abs=0.02)
    assert diff.gate.passed
    assert any("2 times the work" in each for each in diff.notes)


def test_start_up_warm_up_compilation_and_the_end_are_left_out():
    def step(n):
        compiling = [Doing(4, "step/compilation", f"{LOOP} torch.compile")] * (n in (1, 70))
        plotting = [Doing(9, "", "<module>:99 plot:3")] * (n == 150)
        return [*compiling, *passes(3 if n < 10 else 1), *plotting]

    assert gated(run(passes()), run(step)).slowdown == pytest.approx(1, abs=0.02)


def test_compilation_that_never_ends_counts():
    step = [*passes(), Doing(0.1, "step/compilation", f"{LOOP} decay:8 torch.compile")]
    assert named(gated(run(passes()), run(step))) == ["decay"]


def evaluating(every, seconds=3):
    pause = Doing(seconds, "evaluation", f"{LOOP} evaluate:60 torch.bmm()")
    return lambda n: [*[pause] * (n % every == 0), *passes()]


@pytest.mark.parametrize(("old_steps", "new_steps"), [(115, 130), (50, 130), (130, 50), (70, 400)])
def test_runs_of_other_lengths_are_charged_alike_for_evaluation(old_steps, new_steps):
    diff = gated(run(evaluating(60), old_steps), run(evaluating(60), new_steps, seed=1))
    assert diff.slowdown == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("step", [evaluating(15), evaluating(60, seconds=7)])
def test_more_or_longer_evaluation_is_a_slowdown(step):
    diff = gated(run(evaluating(60), 250), run(step, 250))
    assert not diff.gate.passed
    assert named(diff)[0] == "evaluate"


def test_one_new_evaluation_counts_if_the_other_run_lasted_until_then():
    assert named(gated(run(passes(), 100), run(evaluating(60), 100))) == ["evaluate"]


def test_a_run_with_no_samples_compares_by_its_steps_alone():
    old = summary_of(as_profile(Curve(0, 4, [2.0, float("nan"), *[0.08] * 20])))
    diff = gated(old, run(passes()))
    assert diff.rest_slowdown == diff.slowdown == pytest.approx(1.25, abs=0.02)
    assert (diff.changes, diff.gate.passed) == ([], False)
    assert "only the times of steps" in diff.notes[0]


def test_a_function_is_the_same_in_another_checkout_and_on_other_lines():
    old, new = run(passes()), run([*passes(), norms(0.02)], seed=1)
    for stack in new.stacks:
        moved = {"file": "/builds/7/train_v2.py"}
        stack.where = [dataclasses.replace(p, line=p.line + 9, **moved) for p in stack.where]
    (change,) = gated(old, new).changes
    assert (change.function, change.file, change.line) == ("log_norms", moved["file"], 79)


def test_namesakes_in_two_files_are_kept_apart():
    def with_files(root, **seconds):
        found = run([Doing(s, f"span:{n}", f"{LOOP} {n}:1") for n, s in seconds.items()])
        for place in (stack.where[0] for stack in found.stacks):
            place.function, place.file = "load", f"{root}/{place.function}/io.py"
        return found

    old, new = with_files("/a", x=0.05, y=0.05), with_files("/b/c", x=0.05, y=0.09)
    assert [each.file for each in gated(old, new).changes] == ["/b/c/y/io.py"]


def test_a_helper_is_named_only_if_it_changed_under_several_callers():
    def calling(**seconds):
        helped = [Doing(s, f"span:{n}", f"{LOOP} {n}:1 convert:9") for n, s in seconds.items()]
        return run([*passes(), *helped])

    old = calling(read=0.02, write=0.02)
    (change,) = gated(old, calling(read=0.05, write=0.02)).changes
    assert (change.function, change.library_call) == ("read", "convert")
    assert named(gated(old, calling(read=0.04, write=0.04))) == ["convert"]


def test_the_function_of_one_late_rank_is_named_and_not_its_peers_wait():
    old = summary_of(*in_lockstep(*[lambda _: passes()] * 3, steps=100))
    late = [lambda _: passes(), lambda _: passes(), lambda _: [*passes(), norms(0.03)]]
    diff = gated(old, summary_of(*in_lockstep(*late, steps=100)))
    assert (named(diff), diff.new.rank, diff.new.work_per_step) == (["log_norms"], 2, 3 * 64)


def test_the_workers_functions_are_charged_with_the_wait_for_them():
    wait = Doing(0.03, "loading", f"{LOOP} torch.utils.data._get_data")
    new = profile(lambda _: [*passes()[1:], wait], 100)
    new.phases.append("worker")
    new.frames.add(function="decode_image", name="decode_image", file="/data.py", line=4)
    new.stack_parent.append(0)
    new.stack_frame.append(len(new.frames) - 1)
    sample = {"phase": len(new.phases) - 1, "stack": len(new.stack_parent), "state": 0}
    for each in new.slices:
        for column, value in (sample | {"count": 8, "seconds": 0.3}).items():
            getattr(each, f"sample_{column}").append(value)
    first = gated(run(passes()), summary_of(new)).changes[0]
    assert first.function == "decode_image"
    assert first.seconds_per_step == pytest.approx(0.03, rel=0.1)


@pytest.mark.parametrize("new", [summary_of(), summary_of(profile(lambda _: passes(), 3))])
def test_a_gate_with_too_few_steps_fails_and_says_why(new):
    diff = gated(run(passes()), new)
    assert (diff.slowdown, diff.interval, diff.gate.passed) == (None, [], False)
    assert "cannot be compared" in diff.gate.reason
    assert "steps" in diff.notes[0]


def test_what_differs_is_listed_and_what_is_unknown_is_no_difference():
    known = {"commit": "a1", "python": "3.12.1", "CPUs": "2 x EPYC", "package torch": "2.8"}
    known |= {"arguments": "python train.py --lr 0.1 --epochs 3"}
    later = known | {"arguments": "python train.py --lr 0.2 --epochs 3"}
    later |= {"commit": "a1 (dirty)", "package timm": "1.0", "tuned settings": "threads=2"}
    diff = diff_runs(summary_of(**known), summary_of(**later, state="failed"))
    assert list(map(diffs.difference, diff.differences)) == [
        "commit: a1 -> a1 (dirty)",
        "arguments: ... --lr 0.1 ... -> ... --lr 0.2 ...",
        "tuned settings: none -> threads=2",
        "package timm: none -> 1.0",
    ]
    assert "The new run failed." in diff.notes
    diff = diff_runs(summary_of(), summary_of(**later))
    assert diff.differences == []
    assert "Not known for the old run: commit, Python, packages" in diff.notes[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_summary_reads_back_the_same(tmp_path, encoding):
    saved, file = run(evaluating(60)), tmp_path / "run.json"
    write_summary(saved, file)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert read_summary(file) == saved


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda d: d.update(trimtab_run_summary=2), "upgrade Trimtab"),
        (lambda d: d.clear(), "not a run's summary"),
        (lambda d: d.update(blocks="many"), "not a run's summary"),
        (lambda d: d.update(blocks=["NaN", 1]), "blocks must be numbers"),
        (lambda d: d.update(blocks=[0, 0]), "must take some time"),
        (lambda d: d.update(stacks=d["stacks"] * 100), "at most 300"),
        (lambda d: d["phases"].pop(), "one of the phases"),
        (lambda d: d["phases"][0].update(seconds_per_step=-1), "must be numbers"),
        (lambda d: d["totals"].update(step_seconds=5), "must add up"),
    ],
)
def test_a_damaged_summary_is_refused(tmp_path, edit, complaint):
    write_summary(run(passes(), 40), file := tmp_path / "run.json")
    edit(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))
    with pytest.raises(InvalidInputError, match=complaint):
        read_summary(file)
