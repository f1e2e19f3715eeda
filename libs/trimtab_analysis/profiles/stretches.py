"""When in a run something was larger than at other times, and whether it costs enough to matter."""

import math
from dataclasses import dataclass

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import MAD_SCALE, Floats, Mask, ratio
from trimtab_analysis.profiles.timeline import Part, Timeline

# A cure must win back about this share of the time.
A_TENTH = 0.10
_FEWEST_SLICES = 3
_FEWEST_SECONDS = 1.2
_FEWEST_STEPS = 6
_STANDARD_ERRORS = 4.0


@dataclass(frozen=True)
class Stretch:
    """Consecutive slices, and the other slices of training, as arrays with 1 for each member."""

    inside: Floats
    outside: Floats

    @property
    def first(self) -> int:
        return int(np.flatnonzero(self.inside)[0])

    @property
    def last(self) -> int:
        return int(np.flatnonzero(self.inside)[-1])

    @property
    def before(self) -> Floats:
        return self.outside * (np.arange(len(self.outside)) < self.first)

    @property
    def lasts(self) -> bool:
        """Whether it reaches the run's end, or so nearly that the rest may be chance."""
        return bool(self.outside[self.last :].sum() < _FEWEST_SLICES)


@dataclass(frozen=True)
class Cost:
    """What some rows of a timeline cost its rank."""

    timeline: Timeline
    rows: Mask
    stretch: Stretch
    # The rows' share of the time in the stretch, and outside it.
    share: float
    usual_share: float = 0.0

    @property
    def seconds_per_step(self) -> float:
        return self.timeline.per_step(self.timeline.total(self.rows), self.stretch.inside)

    @property
    def is_a_pause(self) -> bool:
        return bool((self.rows & self.timeline.of(Part.EVALUATION, Part.CHECKPOINT)).any())

    @property
    def step_seconds(self) -> Floats:
        """By slice. Evaluation and saves count toward a step only where they are the cost."""
        return self.timeline.lengths if self.is_a_pause else self.timeline.stepping

    @property
    def slowdown(self) -> float:
        return 1 / (1 - min(self.share, 0.999))


def whole(timeline: Timeline) -> Stretch:
    return Stretch(timeline.training, 0 * timeline.training)


def highest_stretch(timeline: Timeline, amounts: Floats, sizes: Floats) -> Stretch | None:
    """The slices in which `amounts` over `sizes` is higher than in the rest, beyond chance."""
    used = np.flatnonzero((timeline.training > 0) & (sizes > 0))
    if len(used) < _FEWEST_SLICES + 2:
        return None
    weights, levels = timeline.lengths[used], amounts[used] / sizes[used]
    weights = np.minimum(weights, weights.sum() / 8)
    mean = levels @ weights / weights.sum()
    above, weighed = (np.append(0, np.cumsum(x)) for x in ((levels - mean) * weights, weights))
    first, end = np.triu_indices(len(used) + 1, _FEWEST_SLICES)
    keep = end - first <= len(used) - 2
    first, end = first[keep], end[keep]
    within = weighed[end] - weighed[first]
    score = (above[end] - above[first]) / np.sqrt(within * (weighed[-1] - within) + 1e-12)
    inside = np.zeros(len(sizes))
    inside[used[first[score.argmax()] : end[score.argmax()]]] = 1
    stretch = Stretch(inside, timeline.training - inside)
    high, low = levels[inside[used] > 0], levels[inside[used] == 0]
    # Medians, so that one pause makes no stretch.
    rise = np.median(high) - np.median(low)
    apart = np.concatenate((high - np.median(high), low - np.median(low)))
    noise = MAD_SCALE * np.median(np.abs(apart)) * math.sqrt(1 / len(high) + 1 / len(low))
    is_long = (
        timeline.lengths @ inside >= _FEWEST_SECONDS and timeline.steps @ inside >= _FEWEST_STEPS
    )
    is_real = rise > _STANDARD_ERRORS * noise and rise > (high.mean() - low.mean()) / 2
    return stretch if is_long and is_real else None


def share_in(amounts: Floats, sizes: Floats, slices: Floats) -> float:
    size = float(sizes @ slices)
    return min(1.0, float(amounts @ slices) / size) if size else 0.0


def slowdown_of_job(timeline: Timeline, stretch: Stretch, of_steps: float) -> float:
    """Evaluation and saves gain nothing from faster steps, so the job gains less than they do."""
    stepping = share_in(timeline.stepping, timeline.lengths, stretch.inside)
    return round(float(of_steps / (stepping + (1 - stepping) * of_steps)), 3)


def cost_of(
    timeline: Timeline, rows: Mask, *, least: float = A_TENTH, amounts: Floats | None = None
) -> Cost | None:
    """The rows' cost, if they take `least` of the steps' time, overall or from some point on."""
    amounts = timeline.total(rows) if amounts is None else amounts
    sizes = timeline.stepping
    overall = share_in(amounts, sizes, timeline.training)
    if ratio(amounts, sizes + 1e-9).max(initial=0) < least:
        return None
    if stretch := highest_stretch(timeline, amounts, sizes):
        high, low = (share_in(amounts, sizes, each) for each in (stretch.inside, stretch.outside))
        # What costs enough in the whole run is dated only if the difference is plain.
        times = 1.8 if overall < least else 2.5 if stretch.lasts else 6
        has_risen = high >= max(least, times * low, low + 0.8 * A_TENTH)
        # Something that comes every so often may not have come yet in a run's first moments.
        is_dated = overall < least or timeline.lengths @ stretch.outside >= _FEWEST_SECONDS
        if has_risen and is_dated and (stretch.lasts or overall >= least):
            return Cost(timeline, rows, stretch, high, low)
    return Cost(timeline, rows, whole(timeline), overall) if overall >= least else None


def idle_share(timeline: Timeline, slices: Floats) -> float:
    """The GPU's idle share, which bounds any cost on the host. 0 if the GPU cannot be read."""
    if not timeline.last(signals.USES_GPU):
        return 1.0
    watched = timeline.signal(signals.GPU_WATCHED)
    busy = timeline.signal(signals.GPU_BUSY) + timeline.signal(signals.GPU_TAKEN)
    return 1 - share_in(busy, watched, slices) if watched @ slices else 0


def cost_on_host(
    timeline: Timeline, rows: Mask, *, least: float = A_TENTH, spoken_for: float = 0.0
) -> Cost | None:
    """As `cost_of`, for time that a busy GPU hides. `spoken_for` is idleness with another cause."""
    cost = cost_of(timeline, rows, least=least)
    if cost is None:
        return None
    share = min(cost.share, idle_share(timeline, cost.stretch.inside) - spoken_for)
    return Cost(timeline, rows, cost.stretch, share, cost.usual_share) if share >= least else None
