"""Notices that checkpoints cost too much, from the times that ranks report for every save."""

import statistics
from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from trimtab_analysis.causes import checkpoint
from trimtab_collector.diagnosis.decisions.pace import LEAST_SLOWDOWN
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_core.units import format_seconds
from trimtab_protos.trimtab.collector.v1 import Finding

_USUAL_SAVES = 5
# A single slow save may be a passing fault of the storage.
_SLOW_SAVES = 2
_SLOW_FOR_SECONDS = 1.0
_KEPT_SAVES = 64
# Saving that never got slower is a fault only once it takes longer than the training does.
_TOO_COSTLY_FROM_THE_START = 2.0


class Save(BaseModel):
    step: int
    # Of the slowest rank, since the others wait for it.
    seconds: float
    ranks: list[int]


class Checkpoints(BaseModel):
    first: list[Save] = []
    latest: list[Save] = []

    @property
    def usual(self) -> float:
        return statistics.median_low([save.seconds for save in self.first] or [0.0])

    def add(self, ranks: Sequence[Rank], before_step: int) -> None:
        """Take in the saves that every rank has had the time to report."""
        known = self.latest[-1].step if self.latest else -1
        by_step: dict[int, dict[int, float]] = {}
        for rank in ranks:
            for step, seconds in rank.checkpoints:
                if known < step <= before_step:
                    times = by_step.setdefault(step, {})
                    times[rank.rank] = times.get(rank.rank, 0.0) + seconds
        for step, times in sorted(by_step.items()):
            longest = max(times.values())
            slowest = sorted(rank for rank, seconds in times.items() if seconds >= 0.75 * longest)
            self.latest.append(Save(step=step, seconds=longest, ranks=slowest))
        self.latest = self.latest[-_KEPT_SAVES:]
        # A save joins the usual ones only once later saves exist to be judged.
        for save in self.latest[:-_SLOW_SAVES]:
            is_new = not self.first or save.step > self.first[-1].step
            if is_new and len(self.first) < _USUAL_SAVES:
                self.first.append(save)
        for save in (*self.first, *self.latest[:-_SLOW_SAVES]):
            save.ranks = []

    def finding(self, step_seconds: float, in_earlier_runs: float = 0.0) -> Finding | None:
        if len(self.latest) <= _SLOW_SAVES or not step_seconds:
            return None
        interval = (self.latest[-1].step - self.latest[-1 - _SLOW_SAVES].step) / _SLOW_SAVES
        training = interval * step_seconds
        judged = self.latest[-max(_SLOW_SAVES, int(_SLOW_FOR_SECONDS / training)) :]
        now = min(save.seconds for save in judged)
        usual = min(filter(None, (self.usual, in_earlier_runs)), default=0.0)
        if (training + now) / (training + usual) > 1 + LEAST_SLOWDOWN:
            before = f", and used to take {format_seconds(usual)}"
        elif (training + now) / training > _TOO_COSTLY_FROM_THE_START:
            usual, before = 0.0, ""
        else:
            return None
        seconds = statistics.median(save.seconds for save in judged)
        votes = Counter(rank for save in self.latest[-_SLOW_SAVES:] for rank in save.ranks)
        most = max(votes.values(), default=0)
        return Finding(
            cause=checkpoint.CAUSE.name,
            ranks=sorted(rank for rank, count in votes.items() if count == most),
            slowdown=(training + seconds) / (training + usual),
            summary=f"Checkpoints take {seconds / (training + seconds):.0%} of the job's time.",
            evidence=[
                f"Each of the last {len(judged)} took about {format_seconds(seconds)}{before}.",
                f"One is saved every {interval:.0f} steps, or {format_seconds(training)}.",
            ],
            advice="Look at the storage that they go to. Otherwise save less often, in shards or "
            "in the background.",
        )

    @property
    def first_slow_step(self) -> int:
        return self.latest[-_SLOW_SAVES].step
