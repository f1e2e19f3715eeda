"""Finds the ranks of a trace that compute for longer than their peers, beyond chance."""

import math

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Mask
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import CONTENDED, NOTABLE, Basis, Suspicion, Usual
from trimtab_analysis.traces.trace import COMPUTE, Kind, Trace
from trimtab_analysis.words import seconds, subject
from trimtab_core.units import format_ranks

# Below this spread of a step's compute, as a share of it, the differences are jitter.
LEAST_SPREAD = 0.07
# Sound machines of one kind differ by less.
_LEAST_EXCESS = 0.06
# Standard deviations of a normal distribution.
_THREE_QUARTERS_WITHIN = 1.15


class Stragglers:
    """A rank's peers are the others of its pipeline stage. The masks are by rank."""

    def __init__(self, trace: Trace, usual: Usual | None) -> None:
        self._trace = trace
        self.stage = stage = arrays.group_ids(trace.stages)
        # By rank and step: the seconds of compute, and what they would be at the peers' pace.
        self._compute = compute = trace.total(*COMPUTE)
        self._fair = fair = compute.copy()
        self.is_slow = np.zeros(len(stage), np.bool_)
        for number in range(stage.max() + 1):
            peers = stage == number
            if peers.sum() > 1:
                before = None if usual is None else usual.compute[peers]
                self.is_slow[peers], fair[peers] = _among_peers(compute[peers], before)
        # Each rank's wait for a core, beyond what is normal for it.
        self.queued = trace.run_queue - (
            arrays.low_medians(stage, trace.run_queue)[stage] if usual is None else usual.run_queue
        )
        self.lacks_a_core = self.is_slow & (
            self.queued >= CONTENDED * (compute - fair).mean(axis=1)
        )

    def factors(self, chosen: Mask) -> Floats:
        """For each entry of the trace, the factor that gives the chosen ranks their peers' pace."""
        by_lane = np.where(chosen[:, None], arrays.ratio(self._fair, self._compute), 1)
        return self._trace.scaling(by_lane, *COMPUTE)

    def times_as_long(self, chosen: Mask) -> float:
        steps = self._steps_behind(chosen)
        return float(self._compute[chosen][:, steps].sum() / self._fair[chosen][:, steps].sum())

    def evidence(self, chosen: Mask) -> list[str]:
        """Says how far the chosen ranks are behind, and how long the others wait for them."""
        trace, steps = self._trace, self._steps_behind(chosen)
        ranks = trace.ranks[chosen].tolist()
        compute, fair = self._compute[chosen].mean(axis=0), self._fair[chosen].mean(axis=0)
        peers = "its" if len(ranks) == 1 else "their"
        where = " in the same stage" if np.ptp(trace.stages) else ""
        evidence = [
            f"{subject(ranks, 'computes', 'compute')} for {seconds(compute[steps])} a step, "
            f"against {seconds(fair[steps])} for {peers} peers{where}, in {steps.sum()} of "
            f"{len(steps)} steps."
        ]
        waiting = trace.total(Kind.WAITING).mean(axis=1)
        theirs, own = np.median(waiting[~chosen]), np.median(waiting[chosen])
        if theirs > 1.5 * own:
            evidence.append(
                f"The other ranks wait {seconds(theirs)} a step for their peers, and "
                f"{format_ranks(ranks)} {f'only {seconds(own)}' if own > 1e-5 else 'not at all'}: "
                "their long collectives are the effect, and not the cause."
            )
        return evidence

    def suspicion(
        self, cause: str, chosen: Mask, summary: str, evidence: list[str], advice: str
    ) -> Suspicion:
        return Suspicion(
            cause,
            Basis.PEERS,
            Remedy(self.factors(chosen)),
            summary,
            evidence,
            advice,
            self._trace.ranks[chosen].tolist(),
            # The others' jitter hides part of what a plainly slow rank costs.
            notable=1.05 if self.times_as_long(chosen) > 1.13 else NOTABLE,
            is_sporadic=self._steps_behind(chosen).mean() < 0.65,
        )

    def _steps_behind(self, chosen: Mask) -> Mask:
        excess = self._compute[chosen].mean(axis=0) - self._fair[chosen].mean(axis=0)
        steps: Mask = excess >= excess.mean() / 3
        return steps


def _among_peers(compute: Floats, usual: Floats | None) -> tuple[Mask, Floats]:
    """Which ranks are slow, and each one's compute by step at the pace of the others."""
    count, steps = compute.shape
    # A rank that had more to do when the job was healthy is allowed as much now.
    allowance = np.ones((count, 1))
    if usual is not None:
        allowance[:, 0] = arrays.ratio(usual, np.quantile(usual, [0.5], method="lower"))
        allowance[allowance < 1 + _LEAST_EXCESS] = 1
    own = compute / allowance
    level = np.median(own, axis=1)
    is_reference = level <= np.quantile(level, 0.5, method="lower")
    if usual is not None:
        is_unchanged = level * allowance[:, 0] < usual * (1 + _LEAST_EXCESS)
        if 0 < is_unchanged.sum() < is_reference.sum():
            is_reference = is_unchanged

    def lead_over(reference: Mask) -> Floats:
        return arrays.ratio(own, np.median(own[reference], axis=0)) - 1

    # The faster half is faster partly by luck, so it serves only to choose the sound ranks.
    is_sound = np.median(lead_over(is_reference), axis=1) < _LEAST_EXCESS
    is_sound |= level <= level[is_reference].max()
    lead = lead_over(is_sound)
    excess = np.median(lead, axis=1, keepdims=True)
    varying = ~is_sound if count == 2 and not is_sound.all() else np.ones(count, np.bool_)
    deviations = np.abs(arrays.ratio(1 + lead, 1 + excess) - 1)[varying]
    noise = np.quantile(deviations, 0.75) / _THREE_QUARTERS_WITHIN
    # The more ranks there are, the further out the unluckiest of them is.
    chance = (math.sqrt(2 * math.log(count)) + 2) * 1.25 * noise / math.sqrt(steps)
    if noise > 2 * LEAST_SPREAD:
        chance *= 1.6  # The batches are uneven, and a run of large ones is the likelier story.
    is_behind = lead > excess / 3
    is_overtaken = ~is_behind & (lead[is_sound].max(axis=0) - lead > excess / 2)
    is_slow = (
        ~is_sound
        & (excess[:, 0] > max(_LEAST_EXCESS, chance))
        & (is_behind.mean(axis=1) >= 0.65)
        & (is_overtaken.mean(axis=1) <= 0.15)
    )
    # Beside a rank that is far behind, one that is a little behind is no part of the fault.
    is_slow &= excess[:, 0] >= min(0.15, excess[is_slow].max(initial=0) / 2)
    if not is_slow.any():
        is_slow = _slow_at_times(own)
    if is_slow.any():
        lead = lead_over(~is_slow)
    return is_slow, compute / np.maximum(1 + lead, 1)


def _slow_at_times(compute: Floats) -> Mask:
    """The one rank, if any, that is far behind in many steps while no other ever is."""
    lead = arrays.ratio(compute, np.quantile(compute, 0.5, axis=0, method="lower")) - 1
    behind = np.where(lead > 2 * _LEAST_EXCESS, lead, 0)
    is_often = (behind > 0).sum(axis=1) >= max(4, compute.shape[1] / 4)
    is_slow: Mask = is_often & (behind.sum(axis=1) > 0.96 * behind.sum())
    return is_slow
