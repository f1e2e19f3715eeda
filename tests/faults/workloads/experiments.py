"""Grid searches, one after another, whose trials each note their start in a file."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import trimtab
from tests.faults.workloads.base import PAUSE_SECONDS, Workload, data_of, not_once
from trimtab.errors import AlreadyExistsError, UnavailableError
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_protos.trimtab.optimizer import v1 as api

_TRIALS = range(1, 7)
# It sleeps, so that most faults find a trial under way.
SCRIPT = 'echo "$1 $2 $$" >> "$0"; sleep 0.5; echo y=$2; echo pid=$$'


class Experiments(Workload):
    needs = frozenset({OPTIMIZER.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.evidence = self.installation.home / "starts"
        self.names = []
        # The process in which each experiment's x was first seen to have succeeded.
        self.seen = {}

    async def work(self):
        while not self.stopping:
            name = f"faults/search-{len(self.names)}"
            await self._start(name)
            self.names.append(name)
            await self._watch(name)

    async def _start(self, name):
        command = ["sh", "-c", SCRIPT, self.evidence, name, "{x}"]
        options = {"maximize": "y", "algorithm": "grid", "confirmations": 0, "parallel": 2}
        with suppress(AlreadyExistsError):
            while True:
                with suppress(UnavailableError, TimeoutError):
                    async with (
                        asyncio.timeout(10),
                        self.installation.client(trimtab.AsyncClient) as client,
                    ):
                        await client.tune(command, {"x": _TRIALS}, name=name, wait=False, **options)
                        return
                await asyncio.sleep(PAUSE_SECONDS)

    async def _watch(self, name):
        request = api.GetExperimentRequest(name)
        while True:
            experiment = await self.insist(
                OPTIMIZER, api.ExperimentsStub, "get_experiment", request
            )
            for trial in experiment.trials:
                if trial.state == "succeeded" and _key(name, trial) not in self.seen:
                    self.seen[_key(name, trial)] = trial.metrics["pid"]
                    self.confirmed_at = max(self.confirmed_at, trial.started_at.timestamp())
                    self.counts.update({"trials": 1, "trials taken up": _was_taken_up(trial)})
            if experiment.state != "running":
                return
            await asyncio.sleep(2 * PAUSE_SECONDS)

    async def audit(self, client, events):
        starts = defaultdict(list)
        for name, x, pid in map(str.split, self.evidence.read_text().splitlines()):
            starts[name, int(x)].append(int(pid))
        trials = [
            (_key(name, trial), trial)
            for name in self.names
            for trial in (await client.experiment(name)).trials
        ]
        for key, trial in trials:
            for problem in self._judge(key, trial, starts[key]):
                yield f"trial {key} {problem}"
        expected = [(name, x) for name in self.names for x in _TRIALS]
        names = [trial.name for _, trial in trials]

        def told(event_type):
            return [each["name"] for each in data_of(events, event_type)]

        for problem in (
            *not_once("trials", expected, [key for key, _ in trials]),
            *not_once("trial.started", names, set(told("trial.started"))),
            *not_once("trial.finished", names, told("trial.finished")),
            *not_once("experiment.finished", self.names, told("experiment.finished")),
        ):
            yield problem

    def _judge(self, key, trial, pids):
        seen = self.seen.get(key)
        if trial.state != "succeeded" or trial.metrics["pid"] != seen:
            yield f"is {trial.state} with {trial.metrics}, and had succeeded in process {seen}"
        elif seen not in pids:
            yield "has a result that none of its processes gave"
        if len(pids) != 1:
            yield f"ran {len(pids)} times"


def _was_taken_up(trial):
    return any("restarted while a trial ran" in note for note in trial.notes)


def _key(name, trial):
    return name, int(trial.values["x"])
