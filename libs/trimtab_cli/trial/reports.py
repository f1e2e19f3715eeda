"""Gathers what a trial's processes send. None of it reaches a service, or the job's history."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from trimtab.probe.channel import Message
from trimtab.settings.setting import Effect, Observation, State
from trimtab.trial.reporter import Rhythm, Step

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Finding


@dataclass
class Process:
    # A process that the probe takes for no rank, such as an evaluator, comes after all the ranks.
    rank: float = float("inf")
    steps: list[Step] = field(default_factory=list)
    rhythm: Rhythm = field(default_factory=Rhythm)
    losses: dict[int, float] = field(default_factory=dict)
    first_step_at: float = 0.0
    has_gpu: bool = False
    # It has made the steps that were asked for, and waits to be ended.
    is_still: bool = False
    profile: Any = None


class Reports:
    def __init__(self, *, keeps_profiles: bool) -> None:
        self.trackers: set[str] = set()
        self._keeps_profiles = keeps_profiles
        self._started_ns = time.perf_counter_ns()
        self._processes: defaultdict[int, Process] = defaultdict(Process)
        self._seen: dict[str, tuple[float, Observation]] = {}
        self._effects: dict[str, Effect] = {}

    @property
    def ranks(self) -> list[Process]:
        """Where a shell script runs several programs, the one with the most steps is the job."""
        stepping = sorted(filter(lambda p: p.steps, self._processes.values()), key=_count_steps)
        by_rank = {each.rank: each for each in stepping}
        ranks = [by_rank[rank] for rank in sorted(by_rank)]
        return [each for each in ranks if each.rank < float("inf")] or ranks

    @property
    def leader(self) -> Process:
        """Ranks keep in step, so the lowest one is measured."""
        return next(iter(self.ranks), None) or Process()

    @property
    def settings(self) -> dict[str, Observation]:
        """A setting has the greatest effect that it has anywhere in the job."""
        return {
            name: replace(seen, effect=self._effects.get(name, seen.effect))
            for name, (_, seen) in self._seen.items()
        }

    def take(self, line: bytes, peer: dict[str, Any]) -> None:
        """`peer` is for notes on the connection that the line came from."""
        message: Message = json.loads(line)
        if "trial" in message:
            self._from_reporter(self._processes[message["trial"]], message)
        elif "join" in message:
            process = peer["process"] = self._processes[message["join"]["pid"]]
            process.rank = message["join"]["placement"]["rank"]
        elif self._keeps_profiles and "records" in message and "process" in peer:
            self._profile_of(peer["process"]).add(message["records"])
        elif self._keeps_profiles and "worker" in message:
            profile = self._profile_of(self._processes[message["worker"]])
            numbers = peer.setdefault("numbers", [])
            numbers += profile.number(message["frames"])
            profile.add_from_worker(message["samples"], numbers)

    def findings(self) -> "list[Finding]":
        from trimtab_analysis import judge
        from trimtab_protos.native import collector as native

        profiles = []
        for process in (each for each in self.ranks if each.profile and each.rank < float("inf")):
            profiles.append(native.Profile())
            process.profile.fill(profiles[-1], time.time_ns() - time.perf_counter_ns())
            profiles[-1].rank = int(process.rank)
        return judge(profiles).weigh([])

    def _profile_of(self, process: Process) -> Any:
        # This loads protobuf, which a trial that is not diagnosed does without.
        from trimtab.uplink.profile import RankProfile

        process.profile = process.profile or RankProfile(self._started_ns)
        return process.profile

    def _from_reporter(self, process: Process, message: Message) -> None:
        if "steps" in message:
            process.first_step_at = process.first_step_at or time.monotonic()
            process.steps += map(Step._make, message["steps"])
            process.rhythm, process.has_gpu = Rhythm(*message["rhythm"]), message["has_gpu"]
            process.losses.update(message["losses"])
        elif "setting" in message:
            self._note_setting(message["setting"], message["seen"], message["weight"])
        elif "tracker" in message:
            self.trackers.add(message["tracker"])
        else:
            process.is_still = True

    def _note_setting(self, name: str, fields: Message, weight: float) -> None:
        seen = Observation(**fields)
        seen = replace(seen, state=State(seen.state), effect=Effect(seen.effect))
        if name not in self._seen or weight >= self._seen[name][0]:
            self._seen[name] = weight, seen
        if seen.state is not State.REFUSED:
            effects = (seen.effect, self._effects.get(name, Effect.NOTHING))
            self._effects[name] = max(effects, key=list(Effect).index)


def _count_steps(process: Process) -> int:
    return len(process.steps)
