"""Verdicts on simulated runs whose truth is known."""

import dataclasses

import pytest

from tests.analysis.sampled import LOOP, Doing, in_lockstep, passes, profile
from trimtab import signals
from trimtab.errors import InvalidInputError
from trimtab_analysis import check_profile, judge
from trimtab_core.frames import DEVICE_BUSY, INTERPRETING, LOOPING
from trimtab_protos.trimtab.collector.v1 import Finding

LOGGING = "<module>:90 main:45 log_norms:60 torch.linalg.norm()"


def healthy(number):
    return passes()


def with_extra(doing, when=lambda number: True):
    return lambda number: [*passes(), *[doing] * when(number)]


def findings(*profiles):
    return judge(profiles).weigh([])


def gist(*profiles):
    return [
        (each.cause, each.ranks, each.where[0].function if each.where else None)
        for each in findings(*profiles)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_the_models_own_passes_and_ordinary_pauses_are_no_finding(seed):
    def step(number):
        evaluation = Doing(1.0, "evaluation", "<module>:90 main:50 evaluate:70 forward:20")
        save = Doing(0.3, "checkpoint", "<module>:90 main:51 torch.save")
        return [*passes(3 if number < 4 else 1), *[evaluation, save] * (number % 60 == 0)]

    assert gist(profile(step, seed=seed)) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_function_that_adds_15_percent_is_named_with_its_line_and_call(seed):
    (found,) = findings(profile(with_extra(Doing(0.015, "", LOGGING)), seed=seed))
    assert found.summary.startswith("log_norms (train.py:60), calling torch.linalg.norm, takes 1")
    assert [(each.function, each.line) for each in found.where][:2] == [
        ("log_norms", 60),
        ("main", 45),
    ]
    assert (found.cause, found.hosts, found.first_step) == ("user_code", ["node"], None)
    assert found.slowdown == pytest.approx(1.15, abs=0.03)


@pytest.mark.parametrize(
    ("path", "frames", "cause", "function"),
    [
        ("", "main:46 time.sleep()", "user_code", "main"),
        ("", "main:46 upload:80 time.sleep()", "user_code", "upload"),
        ("", "main:46 upload:80 retry:85 torch.save", "user_code", "retry"),
        ("loading", "main:41 torch.utils.data.__next__ decode:8", "data_loader", "decode"),
    ],
)
def test_a_fault_that_fills_nearly_every_step_is_not_taken_for_the_loop(
    path, frames, cause, function
):
    run = profile(with_extra(Doing(2, path, f"<module>:90 {frames}")))
    assert gist(run) == [(cause, [0], function)]


def test_each_slowdown_is_that_of_the_whole_job_with_its_evaluation():
    def step(number):
        evaluation = [Doing(10, "evaluation", "<module>:90 main:50 validate:70")]
        return [*passes(), Doing(0.4, "", LOGGING), *(evaluation if number % 20 == 0 else ())]

    # Twenty steps have 2 s of passes, 8 s of logging and 10 s of evaluation.
    evaluation, logging = findings(profile(step))
    assert (evaluation.cause, evaluation.slowdown) == ("evaluation", pytest.approx(2, abs=0.1))
    assert (logging.cause, logging.slowdown) == ("user_code", pytest.approx(20 / 12, abs=0.1))
    assert logging.summary.endswith("% of the steps' time.")


def test_a_cost_counts_however_rarely_it_comes_and_a_small_one_does_not():
    def stall(seconds):
        waiting = Doing(seconds, "loading", f"{LOOP} torch.utils.data.__iter__ shuffle_shards:8")
        return profile(with_extra(waiting, lambda number: number % 100 == 0))

    assert gist(stall(10)) == [("data_loader", [0], "shuffle_shards")]
    assert gist(stall(0.5)) == []


@pytest.mark.parametrize(
    ("path", "seconds", "every", "cause"),
    [
        ("evaluation", 8, 50, "evaluation"),
        ("checkpoint", 0.5, 20, "checkpoint"),
        ("compilation", 0.5, 10, "compilation"),
        ("collection", 0.2, 10, "garbage_collection"),
    ],
)
def test_too_much_of_a_phase_is_its_own_cause(path, seconds, every, cause):
    doing = Doing(seconds, path, "<module>:90 main:50 culprit:70")
    assert gist(profile(with_extra(doing, lambda n: n % every == 0))) == [(cause, [0], "culprit")]


def test_start_up_and_the_first_compilations_are_no_finding():
    compiling = Doing(20, "compilation", LOOP)
    verdict = judge([profile(with_extra(compiling, lambda number: number < 3))])
    assert verdict.weigh([]) == []
    assert verdict.time.compilation == pytest.approx(40, rel=0.1)


@pytest.mark.parametrize(
    ("steps", "grows", "named"),
    [((60, 140, 230), False, True), ((60, 140, 230), True, False), ((4, 9, 15), False, False)],
)
def test_a_few_compilations_count_if_they_keep_coming_for_no_larger_inputs(steps, grows, named):
    step = with_extra(Doing(3, "compilation", LOOP), lambda number: number in steps)
    run = profile(step, work=lambda number: 64 + grows * number)
    assert [each[0] for each in gist(run)] == ["compilation"] * named


def test_python_within_a_pass_is_named_and_tensor_operations_there_are_not():
    def within(state):
        doing = Doing(0.04, "step/forward", f"{LOOP} forward:22 make_mask:33", state)
        return profile(with_extra(doing))

    assert gist(within(INTERPRETING)) == [("user_code", [0], "make_mask")]
    assert gist(within(0)) == []


@pytest.mark.parametrize(("function", "named"), [("forward", False), ("fill_mask", True)])
def test_a_loop_of_tiny_operations_is_named_unless_it_is_a_layer(function, named):
    doing = Doing(0.04, "step/forward", f"{LOOP} forward:22 {function}:33 torch.tanh()", LOOPING)
    assert gist(profile(with_extra(doing))) == [("user_code", [0], function)] * named


def test_a_metric_in_the_training_pass_is_named_by_its_line():
    doing = Doing(0.03, "step/forward", f"{LOOP} forward:24 torchmetrics.Metric.forward")
    (found,) = findings(profile(with_extra(doing)))
    assert (found.where[0].line, found.library_call) == (24, "torchmetrics.Metric.forward")


@pytest.mark.parametrize(("seconds", "named"), [(0.015, False), (0.06, True)])
def test_running_the_model_without_gradients_is_a_finding_only_in_excess(seconds, named):
    doing = Doing(seconds, "step/inference", "<module>:90 main:46 sample:70 forward:20")
    assert [each.where[-3].function for each in findings(profile(with_extra(doing)))] == [
        "sample"
    ] * named


def test_unfreezing_layers_is_a_note():
    def step(number):
        more = 4 if number > 150 else 1
        return [
            dataclasses.replace(
                each,
                seconds=each.seconds
                * (more if each.path.endswith(("backward", "optimizer")) else 1),
            )
            for each in passes()
        ]

    verdict = judge([profile(step)])
    assert (verdict.weigh([]), "by plan" in verdict.notes[0]) == ([], True)


def test_a_function_that_appears_within_a_pass_is_named_and_dated():
    doing = Doing(0.03, "step/forward", f"{LOOP} forward:22 keep_stats:33 torch.histc()")
    (found,) = findings(profile(with_extra(doing, lambda number: number > 150)))
    assert (found.cause, found.where[0].function) == ("user_code", "keep_stats")
    assert found.first_step == pytest.approx(150, abs=15)


def test_a_slowdown_in_the_last_minute_of_a_long_run_is_seen_in_a_profile_that_stays_small():
    long = profile(with_extra(Doing(0.05, "", LOGGING), lambda number: number > 9600), 10_000)
    (found,) = findings(long)
    assert found.first_step == pytest.approx(9600, abs=50)
    assert found.slowdown == pytest.approx(1.5, abs=0.1)
    assert long.ByteSize() < 2 * profile(healthy).ByteSize()


def test_when_every_part_slows_alike_the_machine_is_named_and_no_code():
    (found,) = findings(profile(lambda number: passes(1.4 if number > 150 else 1)))
    assert (found.cause, found.where) == ("host_contention", [])
    assert found.slowdown == pytest.approx(1.4, abs=0.08)


def test_code_goes_before_a_machine_that_has_slowed_more():
    def step(number):
        scale = 1.6 if number > 150 else 1
        return [*passes(scale), Doing(0.02 * scale, "", LOGGING)]

    assert [each[0] for each in gist(profile(step))] == ["user_code", "host_contention"]


@pytest.mark.parametrize("power", [1, 1.7])
def test_larger_inputs_are_a_note_and_no_finding(power):
    def size(number):
        return 1 + number // 100

    verdict = judge([profile(lambda n: passes(size(n) ** power), work=lambda n: 64 * size(n))])
    assert verdict.weigh([]) == []
    assert "times the work" in verdict.notes[0]


def test_growth_with_nothing_but_times_may_be_by_plan():
    def step(number):
        return [Doing(0.2 if number > 150 else 0.1, "step", f"{LOOP} train_step:5 numpy.dot")]

    verdict = judge([profile(step, work=lambda number: 0)])
    assert verdict.weigh([]) == []
    assert "may be by plan" in verdict.notes[0]


def test_one_pass_that_grows_alone_is_not_the_machine():
    (found,) = findings(profile(lambda number: passes(backward=3 if number > 150 else 1)))
    assert (found.cause, found.where[0].line) == ("unexplained", 42)


@pytest.mark.parametrize("path", ["", "step/forward"])
def test_a_function_on_one_rank_is_named_with_that_rank_alone(path):
    slow = with_extra(Doing(0.03, path, LOGGING))
    (found,) = findings(*in_lockstep(healthy, healthy, slow, healthy))
    assert (found.ranks, found.hosts, found.where[0].function) == ([2], ["node-2"], "log_norms")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"work": lambda number: 96}, "workload_imbalance"),
        ({"counts": {signals.PARAMETERS: 1500}}, "stage_imbalance"),
    ],
)
def test_a_rank_with_more_to_do_is_not_told_to_check_its_machine(options, cause):
    heavy = (lambda number: passes(1.5), options)
    ranks = in_lockstep(healthy, heavy, counts={signals.PARAMETERS: 1000})
    (found,) = judge(ranks).weigh([Finding("slow_rank", [1], 1.5, advice="Check its machine.")])
    assert (found.cause, found.ranks) == (cause, [1])
    assert "machine" not in found.advice


def test_a_large_job_is_judged_by_the_ranks_that_matter():
    slow = with_extra(Doing(0.05, "", LOGGING))
    ranks = in_lockstep(*[healthy] * 37, slow, healthy, healthy, steps=60)
    assert gist(*ranks) == [("user_code", [37], "log_norms")]


def test_a_trace_of_a_few_steps_yields_to_a_profile_of_them_all():
    traced = [Finding("slow_rank", [1], 1.2), Finding("data_loader", [0], 1.2)]
    assert judge(in_lockstep(healthy, healthy)).weigh(traced) == []
    assert len(judge([]).weigh(traced)) == 2


def test_the_hosts_time_is_lost_only_while_the_device_is_idle():
    def on_gpu(busy):
        reading = Doing(0.3, "", "<module>:90 main:45 log_loss:61 loss.item()")
        counts = {signals.USES_GPU: 1, signals.GPU_WATCHED: 1, signals.GPU_BUSY: busy}
        return profile(with_extra(reading), counts=counts)

    assert findings(on_gpu(0.97)) == []
    (found,) = findings(on_gpu(0.75))
    assert "log_loss (train.py:61), calling loss.item, waits for the GPU" in found.summary
    assert found.slowdown == pytest.approx(1 / 0.75, abs=0.01)
    assert findings(profile(with_extra(Doing(0.3, "", LOGGING, DEVICE_BUSY)))) == []


def test_a_gpu_that_cannot_be_read_is_said_to_be_unseen():
    verdict = judge([profile(with_extra(Doing(0.3, "", LOGGING)), counts={signals.USES_GPU: 1})])
    assert verdict.weigh([]) == []
    assert "NVML" in verdict.notes[0]


def test_all_the_wall_time_is_accounted_for_across_a_restart():
    first = profile(healthy, 100)
    evaluating = with_extra(Doing(1, "evaluation", LOOP), lambda number: number == 50)
    second = profile(evaluating, 100, attempt=2, start=20)
    verdict = judge([first, second])
    time = dataclasses.asdict(verdict.time)
    assert sum(time.values()) == pytest.approx(second.slices[-1].end_ns / 1e9, abs=0.01)
    expected = {"start_up": 5.1, "restarts": 10.1, "steps": 19.4, "evaluation": 1, "data": 0.4}
    assert time == pytest.approx(dict.fromkeys(time, 0) | expected, abs=0.3)
    assert verdict.goodput == pytest.approx(19.4 / 36, abs=0.01)


def test_a_run_too_short_to_judge_says_so():
    verdict = judge([profile(with_extra(Doing(0.1, "", LOGGING)), 3)])
    assert (verdict.weigh([]), verdict.watched_seconds) == ([], 0)
    assert "Too little to judge by" in verdict.notes[0]


def test_a_profile_whose_indexes_lead_nowhere_is_refused():
    broken = profile(healthy, 10)
    broken.slices[1].sample_stack[0] = 10**6
    with pytest.raises(InvalidInputError, match=r"profile\.slices\.sample_stack"):
        check_profile(broken)
