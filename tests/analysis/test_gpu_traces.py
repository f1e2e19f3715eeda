"""A GPU's time in profiler traces of simulated jobs, whose true times are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.analysis import kineto
from tests.analysis.kineto import Rank, alone, collective, together
from trimtab.errors import InvalidInputError
from trimtab_analysis import diagnose_files
from trimtab_analysis.gpu import split
from trimtab_analysis.gpu.intervals import Intervals
from trimtab_cli.show.diagnoses import print_diagnosis
from trimtab_present.verdicts import headline


def ms(milliseconds):
    return pytest.approx(milliseconds / 1000, rel=0.02, abs=2e-4)


def causes(diagnosis):
    return [(finding.cause, finding.ranks) for finding in diagnosis.findings]


@pytest.fixture
def diagnose(tmp_path):
    def of(*ranks):
        found = diagnose_files([r.write(tmp_path / f"node{n}.json") for n, r in enumerate(ranks)])
        for gpu, parts in zip(found.gpu_time, found.splits, strict=False):
            assert gpu.compute + gpu.exposed_communication + gpu.idle == pytest.approx(gpu.step)
            assert sum(vars(gpu.idle_reasons).get(each, 0) for each in split.Reason) == (
                pytest.approx(gpu.idle)
            )
            assert parts.compute == gpu.compute
        return found

    return of


def busy(rank):
    for _ in range(10):
        rank.kernel(10)
    rank.synchronize()


def launch_bound(rank):
    for _ in range(20):
        rank.work(4, "aten::nonzero")
        rank.kernel(1)


def test_a_busy_gpu_is_no_fault(diagnose):
    found = diagnose(alone(busy))
    (gpu,) = found.gpu_time
    assert (found.findings, found.state, found.notes) == ([], "healthy", [])
    assert (found.step_seconds, gpu.compute, gpu.idle) == (ms(100), ms(100), ms(0))
    assert [(k.name, k.seconds) for k in gpu.top_kernels] == [("at::native::gemm_kernel", ms(100))]


@pytest.mark.parametrize("gaps_at_once", [7, 1000])
def test_late_launches_are_found_with_the_operation_in_the_gaps(
    diagnose, monkeypatch, gaps_at_once
):
    monkeypatch.setattr(split, "_GAPS_AT_ONCE", gaps_at_once)
    found = diagnose(alone(launch_bound))
    (finding,), (gpu,) = found.findings, found.gpu_time
    assert (finding.cause, finding.slowdown) == ("gpu_idle", pytest.approx(4, rel=0.03))
    assert "launch" in finding.summary
    assert (gpu.compute, gpu.idle_reasons.launches) == (ms(20), ms(60.3))
    assert (gpu.host_operations[0].name, gpu.host_operations[0].seconds) == (
        "aten::nonzero",
        ms(60),
    )


def test_with_stacks_the_users_function_is_named(diagnose):
    def step(rank):
        with rank.function("train.py(3): main"):
            with rank.function("torch/nn/modules/module.py(1740): _call_impl"):
                rank.kernel(5)
            with (
                rank.function("lib/metrics.py(12): score"),
                rank.function("json/encoder.py(9): go"),
            ):
                rank.work(45, "<built-in function sorted>", "python_function")

    (finding,) = diagnose(alone(step)).findings
    assert [(p.function, p.file, p.line) for p in finding.where] == [
        ("score", "lib/metrics.py", 12),
        ("main", "train.py", 3),
    ]
    assert finding.library_call == "json.encoder.go"


def test_a_wait_for_the_device_explains_a_gap_up_to_its_own_length(diagnose):
    def step(rank):
        rank.work(30)
        rank.kernel(50)
        rank.synchronize()
        for _ in range(2):
            rank.kernel(2)
            rank.synchronize()
            rank.work(10)

    found = diagnose(alone(step, steps=40))
    reasons = found.gpu_time[0].idle_reasons
    assert (reasons.synchronization, reasons.launches) == (ms(4), ms(46))

    def logging(rank):
        rank.kernel(50)
        rank.synchronize()
        rank.work(30)

    found = diagnose(alone(logging))
    assert found.gpu_time[0].idle_reasons.synchronization == ms(30)
    assert "waits for the device" in found.findings[0].summary
    assert "in aten::item (cudaStreamSynchronize)." in found.findings[0].evidence[2]


@pytest.mark.parametrize(("staging", "transfer"), [(30, 2), (0.1, 30)])
def test_copies_are_found_on_the_host_and_on_the_device(diagnose, staging, transfer):
    def step(rank):
        rank.copy(staging, transfer)
        busy(rank)

    found = diagnose(alone(step))
    (finding,), (gpu,) = found.findings, found.gpu_time
    assert (gpu.idle_reasons.copies, gpu.exposed_copies) == (ms(staging), ms(transfer))
    assert "pin_memory" in finding.advice
    assert finding.slowdown == pytest.approx(1.3, abs=0.02)


def test_the_loader_costs_only_what_the_gpu_idles_for(diagnose):
    def hidden(rank):
        rank.kernel(100)
        rank.load(90)
        rank.synchronize()

    def exposed(rank):
        rank.kernel(100)
        rank.load(150)

    assert diagnose(alone(hidden)).findings == []
    found = diagnose(alone(exposed))
    assert causes(found) == [("data_loader", [0])]
    assert found.gpu_time[0].idle_reasons.data_loader == ms(50)
    assert [cure.setting for cure in found.findings[0].cures] == ["num_workers"]


def test_marks_that_leave_the_loader_out_give_whole_steps(diagnose):
    """A capture from a live job marks its steps so."""
    rank = Rank()
    for number in range(3):
        rank.load(60 if number else 0)
        with rank.step(number):
            busy(rank)
    found = diagnose(rank)
    assert (found.step_seconds, causes(found)) == (ms(160), [("data_loader", [0])])


def test_such_marks_give_whole_steps_on_the_cpu_too(diagnose):
    rank = Rank(model="")
    for number in range(3):
        rank.load(60 if number else 0)
        with rank.step(number):
            rank.work(100)
    found = diagnose(rank)
    assert (found.step_seconds, causes(found)) == (ms(160), [("data_loader", [0])])


def test_a_host_that_runs_ahead_does_not_shorten_the_step(diagnose):
    def step(rank):
        rank.work(5)
        rank.kernel(100)

    rank = alone(step)
    with rank.step(7):  # The stub is the longest of the host's steps.
        rank.synchronize()
    found = diagnose(rank)
    assert (found.step_seconds, found.last_step, found.findings) == (ms(100), 6, [])


def test_gaps_between_kernels_that_are_queued_are_not_the_hosts_fault(diagnose):
    def graph(rank):
        launch = rank.call("cudaGraphLaunch")
        for _ in range(50):
            rank.run(1, launch)
            rank.free_at[0, kineto.COMPUTE_STREAM] += 1
        rank.synchronize()

    found = diagnose(alone(graph))
    assert found.findings == []
    assert found.gpu_time[0].idle_reasons.queued == ms(49)
    assert "already launched" in found.notes[0]


def test_a_trace_without_steps_is_judged_whole(diagnose):
    rank = Rank()
    launch_bound(rank)
    found = diagnose(rank)
    assert (found.step_seconds, found.gpu_time[0].step) == (0, ms(77.2))
    assert causes(found) == [("gpu_idle", [0])]
    assert "No steps are marked" in found.notes[0]


def test_optimizers_mark_steps_even_if_nested_or_several(diagnose):
    rank = Rank()
    for _ in range(5):
        busy(rank)
        for _ in range(2):
            with rank.block("Optimizer.step#Adam.step"), rank.block("Optimizer.step#Adam.step"):
                rank.kernel(0.1)
            rank.work(0.2)
    assert diagnose(rank).step_seconds == ms(100.5)


def test_gpus_that_take_turns_in_one_process_are_not_starved(diagnose):
    def step(rank):
        for gpu in range(2):
            rank.kernel(50, gpu=gpu)
            rank.synchronize()

    found = diagnose(alone(step))
    assert found.findings == []
    assert "2 GPUs, which are busy for 50%, 50%" in found.notes[0]


@pytest.mark.parametrize(
    ("is_lost", "note"),
    [(lambda n: n >= 35, "only 3 of its 5 steps"), (lambda n: n % 2, "lacks the kernels of 49%")],
)
def test_work_that_the_profiler_lost_is_not_idle_time(diagnose, is_lost, note):
    rank, kernels = alone(busy), iter(range(60))
    rank.events = [e for e in rank.events if e["cat"] != "kernel" or not is_lost(next(kernels))]
    found = diagnose(rank)
    assert found.findings == []
    assert note in found.notes[0]


def data_parallel(compute=(), host=(), transfer=5):
    def step(ranks):
        for number, rank in enumerate(ranks):
            rank.work(dict(host).get(number, 0))
            rank.kernel(dict(compute).get(number, 100))
        collective(ranks, transfer)
        for rank in ranks:
            rank.kernel(1)
            rank.synchronize()

    return together(step)


@pytest.mark.parametrize(
    ("job", "expected", "slowdown"),
    [
        ({"compute": {2: 150}}, ("slow_rank", [2]), 156 / 106),
        ({"host": {1: 50}}, ("gpu_idle", [1]), 156 / 106),
        ({"transfer": 101}, ("communication", []), 2),
    ],
)
def test_with_every_rank_the_cause_of_long_collectives_is_told(diagnose, job, expected, slowdown):
    found = diagnose(*data_parallel(**job))
    assert causes(found) == [expected]
    assert found.findings[0].slowdown == pytest.approx(slowdown, rel=0.02)
    assert found.splits[0].communication == ms(job.get("transfer", 5))
    assert found.notes == []


@pytest.mark.parametrize("present", [[0], [0, 1], [0, 1, 3]])
def test_a_missing_straggler_gets_neither_the_network_nor_another_rank_blamed(diagnose, present):
    ranks = data_parallel(compute={1: 120, 2: 300})
    found = diagnose(*(ranks[number] for number in present))
    assert (found.findings, found.world_size) == ([], 4)
    assert f"{len(present)} of 4 ranks" in found.notes[0]


def test_a_gap_in_the_ranks_shows_that_some_are_missing(diagnose):
    ranks = data_parallel(compute={1: 300})[::2]
    for rank in ranks:
        del rank.about["distributedInfo"]["world_size"]
    found = diagnose(*ranks)
    assert found.findings == []
    assert "2 of an unknown number of ranks (ranks 0, 2)" in found.notes[0]


def test_a_straggler_that_is_present_is_named_though_others_are_missing(diagnose):
    (finding,) = diagnose(*data_parallel(compute={1: 150})[:2]).findings
    assert (finding.cause, finding.ranks) == ("slow_rank", [1])
    assert "if the missing ranks keep up" in finding.evidence[-1]


def test_a_sharded_job_that_overlaps_its_communication_is_no_fault(diagnose):
    def step(ranks):
        for _ in range(10):
            collective(ranks, 9, name="ncclDevKernel_AllGather_RING_LL", overlapped=True)
            for rank in ranks:
                rank.kernel(10)
                rank.wait(kineto.COMPUTE_STREAM, on=kineto.NCCL_STREAM)
        for rank in ranks:
            rank.synchronize()

    found = diagnose(*together(step))
    gpu = found.gpu_time[0]
    assert found.findings == []
    assert (gpu.overlapped_communication, gpu.exposed_communication) == (ms(90), ms(0))


def test_groups_that_carry_different_things_are_not_compared(diagnose):
    def step(ranks):
        for _ in range(10):
            for rank in ranks:
                rank.kernel(10)
            for pair in (0, 1):
                collective(ranks[2 * pair : 2 * pair + 2], 0.1, group=f"tensor {pair}")
        for pair in (0, 1):
            collective(ranks[pair::2], 25, group=f"data {pair}")
        for rank in ranks:
            rank.synchronize()

    assert diagnose(*together(step)).findings == []


@pytest.mark.parametrize(
    "name",
    [
        "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
        "void rccl_main_kernel<false>(ncclDevComm*)",
        "mscclKernel_Sum_half_Simple",
        "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 2>(float**)",
        "void vllm::cross_device_reduce_1stage<half, 2>(vllm::RankData*)",
    ],
)
def test_collectives_are_known_by_their_kernels(diagnose, name):
    def step(rank):
        rank.kernel(10, name="triton_poi_fused_all_reduce_0")
        collective([rank], 90, name=name)
        rank.synchronize()

    found = diagnose(alone(step))
    assert (found.gpu_time[0].exposed_communication, found.findings) == (ms(90), [])
    assert "1 of an unknown number of ranks" in found.notes[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rank": 1, "world_size": 8}, "their world sizes are 2 and 8"),
        ({"rank": 1, "world_size": 2, "clock": 9e6}, "taken at 2026-09-21 15:36:40 and 2026-09-21"),
        ({"rank": 1, "world_size": 2, "model": "T4", "clock": 5.01e6}, "on NVIDIA H100 and on T4"),
        ({"rank": 1, "world_size": 2, "compute": 200}, "the same steps take 101 ms and 201 ms"),
        ({"rank": 0, "world_size": 2}, "the same rank and steps"),
    ],
)
def test_files_of_different_jobs_are_refused_with_how_they_differ(diagnose, other, message):
    def job(compute=100, **about):
        def step(rank):
            rank.kernel(compute)
            collective([rank], 1)
            rank.synchronize()

        return alone(step, **about)

    with pytest.raises(InvalidInputError, match=message):
        diagnose(job(rank=0, world_size=2), job(**other))


def test_ranks_whose_marks_jitter_are_still_one_job(diagnose):
    ranks = [Rank(number, 2, model="") for number in range(2)]
    for rank, lengths in zip(ranks, [(60, 70, 110), (400, 95, 90)], strict=True):
        for number, length in enumerate(lengths):
            with rank.step(number):
                rank.work(length, "gloo:all_reduce", "user_annotation")
    assert [each.rank for each in diagnose(*ranks).splits] == [0, 1]


def test_two_processes_that_exchange_nothing_are_not_ranks(diagnose):
    with pytest.raises(InvalidInputError, match="give the files of one run"):
        diagnose(alone(busy), alone(busy))


def test_of_a_profilers_cycles_the_slowest_is_judged(diagnose):
    later = Rank(clock=9e6)
    for number in (21, 22):
        with later.step(number):
            launch_bound(later)
            launch_bound(later)
    found = diagnose(alone(busy), later)
    assert (found.first_step, causes(found)) == (21, [("gpu_idle", [0])])


def test_the_terminal_shows_the_split_the_reasons_and_the_kernels(diagnose, capsys):
    print_diagnosis(diagnose(alone(launch_bound, rank=3, world_size=8)))
    shown = capsys.readouterr().out
    for text in ("1 of 8 ranks", "(75%)", "has not launched", "aten::nonzero", "gemm_kernel"):
        assert text in shown


pairs = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), max_size=8)


@given(pairs, pairs)
def test_intervals_are_sets_of_moments(ours, theirs):
    def both(pairs):
        starts, lengths = np.array(pairs, np.float64).reshape(-1, 2).T
        units = {n for start, length in pairs for n in range(start, start + length)}
        return Intervals.merged(starts, starts + lengths), units

    (a, a_units), (b, b_units) = both(ours), both(theirs)
    free = set(range(5, 25)) - a_units
    for found, units in (
        (a & b, a_units & b_units),
        (a - b, a_units - b_units),
        (a.gaps(5, 25), free),
    ):
        before = [sum(unit < time for unit in units) for time in range(40)]
        assert found.seconds_before(np.arange(40.0)).tolist() == before


def test_a_folders_traces_are_found_at_any_depth_among_other_files(tmp_path):
    def step(ranks):
        for rank in ranks:
            rank.kernel(10)
        collective(ranks, 1)

    (tmp_path / "node1" / "logs").mkdir(parents=True)
    (tmp_path / "node0").mkdir()
    for folder, rank in zip(("node0", "node1/logs"), together(step, size=2), strict=True):
        rank.write(tmp_path / folder / "trace.json")
    (tmp_path / "metrics.csv").write_text("epoch,loss\n1,0.5\n")
    (tmp_path / "node0" / "labels.json").write_text('["cat", "dog"]')
    (tmp_path / "node0" / "._trace.json").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert [each.rank for each in diagnose_files([tmp_path]).gpu_time] == [0, 1]


def test_a_trace_of_the_gpu_alone_does_not_say_what_the_host_did(diagnose):
    rank = alone(launch_bound)
    rank.events = [each for each in rank.events if each["cat"] in ("kernel", "cuda_runtime")]
    assert "ProfilerActivity.CPU" in diagnose(rank).gpu_time[0].host_operations[0].name


def test_a_profilers_first_step_keeps_its_number(diagnose):
    rank = Rank()
    with rank.step(0):
        launch_bound(rank)
    assert " is slow in step 0: " in headline(diagnose(rank))
