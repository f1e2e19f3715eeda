"""An unmodified three-rank DDP script under `trimtab run --torch`."""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.ranks import wait_until_connected
from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import wait_for
from tests.torch.forking import SERVER, VARIABLES

pytestmark = pytest.mark.timeout(900)

RANKS = 3
SCRIPT = Path(__file__).with_name("train.py")


class Training:
    def __init__(self, process):
        self._process = process
        self.rounds = []

    def train(self, steps):
        self.rounds.append(steps)
        print(steps, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"

    def finish(self):
        output, _ = self._process.communicate("")
        assert self._process.returncode == 0
        return json.loads(output)


@contextmanager
def training(stack, flags, name, launcher=(SERVER, "ranks", RANKS)):
    command = (TRIMTAB, "run", "--torch", "--name", name, "--", sys.executable, *launcher)
    with stack.spawn(*command, SCRIPT, *flags, env=VARIABLES) as process:
        yield Training(process)


@pytest.fixture
def without_trimtab(run_forked):
    def run(flags, rounds):
        typed = "".join(f"{steps}\n" for steps in rounds)
        done = run_forked(SCRIPT, *flags, ranks=RANKS, typed=typed)
        return json.loads(done.stdout.splitlines()[-1])

    return run


def switch(client, name, *on):
    assert client.trace_off(name, wait_seconds=60).delivery == "applied"
    if on:
        assert client.trace_on(name, *on, wait_seconds=60).delivery == "applied"


def test_each_switch_gives_its_own_spans_and_the_losses_do_not_change(
    stack, client, name, without_trimtab
):
    flags = ["--workers=1"]
    expected = {
        "Step": {"step": 4},
        "FP": {"forward": 4, "backward": 4},
        "DataLoader": {"dataloader": 4},
        "SaveCheckpoint": {"save_checkpoint": 1},
        "CommunicationOperator": {"ddp_all_reduce": 4, "all_reduce": 1},
    }
    torchrun = ("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}")
    address = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    with training(stack, flags, name, (*torchrun, *address)) as run:
        run.train(4)
        wait_until_connected(client, name, RANKS)
        periods = {}
        for on in expected:
            switch(client, name, on)
            started_ns = time.time_ns()
            run.train(4)
            switch(client, name)
            periods[on] = range(started_ns, time.time_ns())
            run.train(2)
        result = run.finish()
    # A broadcast is the script's wait for its next order, and spans the moment of switching.
    spans = [span for span in client.spans(name) if span.name != "broadcast"]
    for on, counts in expected.items():
        found = Counter((s.rank, s.name) for s in spans if s.start_ns in periods[on])
        assert found == {(rank, kind): n for rank in range(RANKS) for kind, n in counts.items()}
    assert len(spans) == RANKS * sum(sum(counts.values()) for counts in expected.values())
    assert Counter(step.rank for step in client.steps(name)) == dict.fromkeys(range(RANKS), 34)
    assert len(client.members(client.job(name).id)) == 1 + RANKS
    assert result == without_trimtab(flags, run.rounds)


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ("--accumulate=3 --two-optimizers --bucket-views", 3),
        ("--hook=early --compile=inner", 1),
        ("--hook=late --compile=model", 1),
        ("--compile=step", 1),
        ("--uneven", 1),
    ],
)
def test_other_ways_to_train_keep_their_results(
    stack, client, name, without_trimtab, flags, passes
):
    with training(stack, flags.split(), name) as run:
        run.train(3)
        wait_until_connected(client, name, RANKS)
        switch(client, name, "Step", "FP", "CommunicationOperator")
        run.train(5)
        result = run.finish()
    assert result == without_trimtab(flags.split(), run.rounds)
    assert bool(result["hook_calls"]) == ("--hook" in flags)
    assert bool(result["graphs"]) == ("--compile" in flags)
    counts = Counter(span.name for span in client.spans(name) if span.rank == RANKS - 1)
    steps = 5 + (RANKS - 1 if "--uneven" in flags else 0)
    assert counts["ddp_all_reduce"] == steps
    made = [step for step in client.steps(name) if step.rank == RANKS - 1]
    assert len(made) == len(result["losses"][-1])
    assert [counts["step"], counts["forward"], counts["backward"]] == [steps, *[steps * passes] * 2]


def test_a_capture_brings_back_the_same_steps_of_each_chosen_rank(
    stack, client, name, without_trimtab, tmp_path
):
    with training(stack, [], name) as run, ThreadPoolExecutor() as pool:
        run.train(5)
        wait_until_connected(client, name, RANKS)
        arguments = ("trace", "capture", name, "--steps", "3", "--ranks", "0,2", "-o", tmp_path)
        capture = pool.submit(stack.json, *arguments)
        wait_for(lambda: run.train(5) or capture.done(), seconds=300)
        result = run.finish()
    taken = capture.result()
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "rank-0.pt.trace.json",
        "rank-2.pt.trace.json",
    ]
    wanted = {f"ProfilerStep#{taken['first_step'] + n}" for n in range(3)}
    for rank, file in taken["files"].items():
        trace = json.loads(Path(file).read_text())
        names = {event.get("name", "") for event in trace["traceEvents"]}
        assert {each for each in names if each.startswith("ProfilerStep")} == wanted
        assert {"aten::addmm", "gloo:all_reduce"} <= names
        assert trace["distributedInfo"]["rank"] == int(rank)
    diagnosis = stack.json("diagnose", "--file", tmp_path)
    assert [split["rank"] for split in diagnosis["splits"]] == [0, 2]
    assert f"2 of {RANKS} ranks" in diagnosis["notes"][0]
    assert result == without_trimtab([], run.rounds)
