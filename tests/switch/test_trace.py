"""`trimtab trace` against running ranks."""

import gzip
import json
import os
import signal
from collections import Counter
from itertools import groupby

import pytest

from tests.support.ranks import finish, ranks, wait_for_steps
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError

SPAN_OF = {
    "Step": "step",
    "FP": "forward",
    "DataLoader": "dataloader",
    "SaveCheckpoint": "save_checkpoint",
    "CommunicationOperator": "all_reduce",
}


def switches_on(client, job):
    return [switch.name for switch in client.trace_status(job).state.switches if switch.on]


def test_on_brings_spans_and_off_stops_them(stack, shell, client, name):
    with ranks(stack, client, name, 2) as running:
        wait_for_steps(client, name)
        assert list(client.spans(name)) == []
        assert shell.json("trace", "on", name)["applied_ranks"] == [0, 1]
        wait_for(
            lambda: len({(span.rank, span.name) for span in client.spans(name)}) == 10, pause=0.5
        )
        assert "Applied by ranks 0-1." in shell.cli("trace", "off", name).stdout
        wait_for_steps(client, name)
        settled = client.job(name).run.progress.spans
        wait_for_steps(client, name)
        made = [finish(rank)["steps"] for rank in running]
    assert len(list(client.spans(name))) == settled
    assert Counter(step.rank for step in client.steps(name)) == dict(enumerate(made))


def test_each_switch_alone_gives_its_own_span(stack, client, name):
    with ranks(stack, client, name) as (rank,):
        for switch in SPAN_OF:
            client.trace_on(name, switch, steps=3)
            wait_for(lambda: not switches_on(client, name), pause=0.2)
        finish(rank)
    in_order = sorted(client.spans(name), key=lambda span: span.start_ns)
    assert [kind for kind, _ in groupby(span.name for span in in_order)] == [*SPAN_OF.values()]


def test_a_count_of_steps_traces_that_many_on_the_chosen_ranks(stack, shell, client, name):
    with ranks(stack, client, name, 3) as running:
        shell.cli("trace", "on", name, "checkpoint", "--ranks", "1")
        shell.cli("trace", "on", name, "step,forward", "--steps", "20", "--ranks", "0,2")
        wait_for(lambda: switches_on(client, name) == ["SaveCheckpoint"])
        for rank in running:
            finish(rank)
    counts = Counter((span.rank, span.name) for span in client.spans(name))
    assert counts.pop((1, "save_checkpoint")) > 0
    assert counts == {(rank, kind): 20 for rank in (0, 2) for kind in ("step", "forward")}
    authors = [change.changed_by for change in client.trace_history(name)]
    assert authors[0] == "expiry"
    assert ["@" in author for author in authors] == [False, True, True]
    assert "Step, FP on ranks 0, 2, for 20 steps" in shell.cli("trace", "show", name).stdout


def test_steps_that_a_run_did_not_finish_are_not_left_for_the_next(stack, client, name):
    with ranks(stack, client, name) as (rank,):
        client.trace_on(name, steps=10**6)
        finish(rank)
    wait_for(lambda: not switches_on(client, name))


def test_no_job_no_rank_and_a_silent_rank_are_different_answers(
    stack, wait_for_ranks, shell, client, job
):
    assert "no such job" in shell.cli("trace", "on", "no/such", status=2).stderr
    assert "No rank connected" in shell.cli("trace", "on", job).stdout
    with ranks(stack, client, job, 2, world_size=3) as running:
        os.kill(running[1].pid, signal.SIGSTOP)
        wait_for_ranks(10)
        answer = shell.cli("trace", "off", job).stdout
        assert "Applied by rank 0. Ranks 1-2 have not answered (rank 2 not connected)." in answer
        wait_for_ranks(0.1)
        assert "Rank 1 has not answered." in shell.cli("trace", "on", job, "--ranks", "1").stdout
        os.kill(running[1].pid, signal.SIGCONT)
        wait_for(lambda: client.trace_status(job).applied_ranks == [0, 1])
    wait_for(lambda: client.trace_status(job).delivery == "no_rank_connected")


@pytest.mark.parametrize(
    ("arguments", "field"),
    [(["gpu"], "switches"), (["--for", "soon"], "--for"), (["--ranks", "3-1"], "--ranks")],
)
def test_bad_arguments_name_their_field(shell, arguments, field):
    assert field in shell.cli("trace", "on", "a/b", *arguments, status=2).stderr


@pytest.mark.parametrize("limit", [{"seconds": float("nan")}, {"steps": 0}, {"ranks": [-1]}])
def test_the_service_refuses_bad_limits(client, limit):
    with pytest.raises(InvalidInputError, match=next(iter(limit))):
        client.trace_on("a/b", **limit)


def test_the_export_is_one_timeline_whose_spans_nest(
    stack, run_once, shell, client, name, tmp_path
):
    file = tmp_path / "timeline.json.gz"
    run_once(name)
    assert "no spans" in shell.cli("trace", "export", name, "-o", file, status=1).stderr
    assert list(tmp_path.iterdir()) == []
    with ranks(stack, client, name, 2) as running:
        client.trace_on(name, steps=5)
        wait_for(lambda: not switches_on(client, name))
        for rank in running:
            finish(rank)
    summary = shell.json("trace", "export", name, "-o", file)
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert (summary["ranks"], summary["spans"]) == ([0, 1], len(spans))
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    steps = {(e["pid"], e["args"]["step"]): e for e in spans if e["cat"] == "Step"}
    forwards = [event for event in spans if event["name"] == "forward"]
    assert len(forwards) == len(steps) == 10
    for forward in forwards:
        step = steps[forward["pid"], forward["args"]["step"]]
        assert titles[step["pid"]].startswith(f"rank {step['args']['rank']} ")
        assert step["tid"] == forward["tid"]
        assert 0 < step["ts"] <= forward["ts"]
        assert forward["ts"] + forward["dur"] <= step["ts"] + step["dur"]


def test_a_capture_says_why_it_cannot_be_taken(stack, shell, client, job, tmp_path):
    assert "no rank" in shell.cli("trace", "capture", job, cwd=tmp_path, status=1).stderr
    with ranks(stack, client, job):
        refused = shell.cli("trace", "capture", job, cwd=tmp_path, status=1)
    assert "rank 0: the program does not use PyTorch" in refused.stderr
    assert list(tmp_path.iterdir()) == []
