"""Which process is blamed for a run's end, and what is said of it."""

import signal

import pytest

from trimtab.uplink.deaths import Reader, last_traceback, lost_a_peer
from trimtab_analysis.ending import Ending
from trimtab_analysis.post_mortem import explain
from trimtab_cli.launch.command import Request
from trimtab_cli.launch.post_mortem.stops import find_stop
from trimtab_core.masking import Masker
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, PostMortem, Raised, Stop

SECOND = 10**9
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4411"
TIMED_OUT = "RuntimeError: [gloo/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv"


def death(rank, second, said="", part=DeathPart.FAULT, **fields):
    raised = [Raised(*said.split(": ", 1))] if said else []
    part = DeathPart.VICTIM if lost_a_peer(said) else part
    return Death(
        part, rank, time_ns=round(second * SECOND), raised=raised, host=f"n{rank}", **fields
    )


def finding_of(*reports, **known):
    return explain(
        Ending([r if isinstance(r, PostMortem) else PostMortem([r]) for r in reports], **known)
    ).finding


@pytest.mark.parametrize(
    ("said", "is_victim"),
    [
        (CLOSED, True),
        ("DistBackendError: NCCL communicator was aborted on rank 3", True),
        ("DistBackendError: ncclRemoteError: a remote process exited prematurely", True),
        ("[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", True),
        ("DistBackendError: NCCL error, invalid usage: Duplicate GPU detected", False),
        ("DistNetworkError: The server socket has failed to listen: EADDRINUSE", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("TypeError: ProcessGroupNCCL() got an unexpected keyword argument 'timeout'", False),
    ],
)
def test_only_a_broken_collective_makes_a_victim(said, is_victim):
    assert lost_a_peer(said) == is_victim


def test_a_victim_is_not_blamed_for_a_clock_that_is_behind():
    finding = finding_of(
        death(0, 10, CLOSED), death(1, 50, "ValueError: no"), death(2, 51, "OSError: x")
    )
    assert (finding.ranks, finding.hosts) == ([1], ["n1"])
    assert finding.evidence == [
        "Rank 2 failed as well, later.",
        "Rank 0 failed only because a collective broke.",
    ]


@pytest.mark.parametrize(
    ("said", "others", "ranks", "words"),
    [
        (CLOSED, [death(1, 9, part=DeathPart.FINISHED)], [1], "exited with status 0"),
        (TIMED_OUT, [death(1, 12, part=DeathPart.STOPPED)], [1], "never reached"),
        (TIMED_OUT, [death(n, 12, part=DeathPart.STOPPED) for n in (1, 2)], [], "not seen"),
    ],
)
def test_with_only_victims_a_rank_is_named_if_it_alone_was_missing(said, others, ranks, words):
    finding = finding_of(death(0, 10, said), *others)
    assert (finding.ranks, words in finding.summary) == (ranks, True)


def test_a_node_that_fell_silent_is_why_its_peers_failed():
    finding = finding_of(death(0, 10, CLOSED), lost_hosts=["n1"], lost_ranks=[1])
    assert (finding.cause, finding.ranks, finding.hosts) == ("crash", [1], ["n1"])


@pytest.mark.parametrize(
    ("stop_second", "cause"), [(5000.2, "crash"), (4990, "preempted"), (10, "crash")]
)
def test_a_stop_counts_if_it_came_first_and_was_not_survived(stop_second, cause):
    stop = Stop(signal.SIGTERM, round(stop_second * SECOND), "Slurm", preempted=True)
    stopped = PostMortem([death(0, 5001, part=DeathPart.STOPPED, signal=signal.SIGTERM)], stop)
    assert finding_of(stopped, death(1, 5000, signal=signal.SIGKILL)).cause == cause


@pytest.mark.parametrize(
    ("reason", "is_preempted"),
    [(" DUE TO PREEMPTION", True), (" DUE TO TIME LIMIT", False), ("", False)],
)
def test_slurms_own_words_decide(reason, is_preempted):
    said = f"slurmstepd: error: *** JOB 81 ON n3 CANCELLED AT 2030-01-01T10:00:00{reason} ***\n"
    stop = find_stop([Request(signal.SIGTERM, 5, "")], said, {"SLURM_JOB_ID": "81"}, 9)
    assert (stop.preempted, stop.notice.endswith(reason)) == (is_preempted, True)


@pytest.mark.parametrize(
    ("said", "words"),
    [
        (
            "OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB. GPU 0 has a total "
            "capacity of 40.00 GiB of which 1.50 GiB is free.",
            "GPU memory, at a peak of 38.5 GiB",
        ),
        ("AcceleratorError: CUDA error: out of memory", "GPU memory, at a peak of 2 GiB"),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9", "GPU"),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.", "host"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "host"),
    ],
)
def test_an_allocators_error_is_a_lack_of_memory(said, words):
    finding = finding_of(death(0, 1, said), gpu_peak_bytes=2 * 2**30)
    assert (finding.cause, f"ran out of {words}" in finding.summary) == ("out_of_memory", True)


def test_a_quota_is_not_memory():
    assert finding_of(death(0, 1, "RpcError: RESOURCE_EXHAUSTED: quota exceeded")).cause == "crash"


def test_a_printed_traceback_gives_the_users_frames():
    printed = (
        "[rank3]: Traceback (most recent call last):\n"
        '[rank3]:   File "train.py", line 9, in fit\n[rank3]:     model(x)\n'
        '[rank3]:   File "/v/lib/python3.12/site-packages/torch/nn/module.py", line 5, in call\n'
        '[rank3]:   File "/src/net.py", line 4, in forward\n'
        '[rank3]:   File "/src/net.py", line 4, in <lambda>\n'
        "[rank3]: shapes.ShapeError: 3 is not 4\n"
    )
    (raised,) = Reader(Masker(), folder="/src").exceptions(last_traceback(printed))
    assert (raised.type, raised.message) == ("ShapeError", "3 is not 4")
    assert [(each.function, each.file, each.line) for each in raised.where] == [
        ("forward", "/src/net.py", 4),
        ("fit", "/src/train.py", 9),
    ]


def test_of_a_chain_the_exception_at_the_users_line_is_named():
    def link(kind, *lines):
        stack = [("load", "/src/data.py", line, "") for line in lines]
        return {"type": kind, "message": "no", "stack": stack, "is_cause": True}

    found = Death(rank=0)
    chain = [link("RuntimeError", 8, 20), link("OSError", 3, 6, 20), link("gaierror", 3, 6, 20)]
    Reader(Masker()).add_exceptions(found, chain)
    finding = finding_of(found)
    assert finding.summary == (
        "Rank 0 crashed in load (data.py:3) with OSError: no. That led to RuntimeError: no."
    )
    assert [each.line for each in finding.where] == [3, 6, 8, 20]
