"""One rank's profile as a table: a row for each kind of sample, and a column for each slice."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab import signals
from trimtab.signals import Signal
from trimtab_analysis.arrays import Floats, Mask
from trimtab_core import phases
from trimtab_core.frames import DEVICE_BUSY, Frame
from trimtab_core.stack_tree import unfold_stacks
from trimtab_protos.native import collector as native

Stack = tuple[Frame, ...]


class Part(Enum):
    """What a moment counts as. Of nested phases, the first here decides."""

    WORKER = auto()
    THREAD = auto()
    COMPILATION = auto()
    CHECKPOINT = auto()
    EVALUATION = auto()
    COLLECTION = auto()
    COMMUNICATION = auto()
    LOADING = auto()
    OPTIMIZER = auto()
    BACKWARD = auto()
    FORWARD = auto()
    OTHER = auto()


PASSES = (Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER)
_MAX_SIGNAL = 1e60
_PHASE_OF = {part: getattr(phases, part.name) for part in Part if part is not Part.OTHER}
# While a device works, the host's time in these parts costs nothing, and counts as the model's.
_HIDDEN_BY_A_DEVICE = (Part.COLLECTION, Part.LOADING, Part.OTHER)


class Row(NamedTuple):
    part: Part
    phases: tuple[str, ...]
    state: int
    stack: Stack


class Timeline:
    def __init__(self, profile: native.Profile) -> None:
        self.rank = profile.rank
        self.launched = profile.launched_ns / 1e9
        slices = profile.slices
        self.starts = np.array([each.start_ns / 1e9 for each in slices])
        self.ends = np.array([each.end_ns / 1e9 for each in slices])
        self.lengths = np.maximum(self.ends - self.starts, 0)
        self.steps = np.array([float(each.steps) for each in slices])
        self.first_steps = [each.first_step for each in slices]
        self.last_steps = [each.last_step for each in slices]
        self._signals = _signals(profile)
        frames = [Frame(f.function, f.file, f.line, f.library, f.name) for f in profile.frames]
        self.stacks = unfold_stacks(profile.stack_parent, profile.stack_frame, frames)
        self.modes = profile.modes
        # Seconds and counts of samples are by row and slice.
        self.rows, self.seconds, self.counts = _table(profile, self.stacks)
        self._parts = [row.part.value for row in self.rows]
        # The rows that some finding has accounted for.
        self.blamed: Mask = np.zeros(len(self.rows), np.bool_)
        # By slice, the share of the other rows' time that is lost to what slows them all.
        self.drag: Floats = np.zeros(len(slices))

    def select(self, wanted: Callable[[Row], object]) -> Mask:
        return np.fromiter((bool(wanted(row)) for row in self.rows), np.bool_, len(self.rows))

    def of(self, *parts: Part) -> Mask:
        return np.isin(self._parts, [part.value for part in parts])

    def total(self, rows: Mask) -> Floats:
        """Seconds by slice."""
        by_slice: Floats = self.seconds[rows].sum(axis=0)
        return by_slice

    def signal(self, signal: Signal) -> Floats:
        """By slice; 0 where it was not counted."""
        values = self._signals.get((signal.name, signal.unit), 0 * self.lengths)
        return np.clip(np.nan_to_num(values), 0, _MAX_SIGNAL)

    def last(self, signal: Signal) -> float:
        values = self.signal(signal)
        return float(values[values != 0][-1]) if values.any() else 0.0

    def metrics(self) -> dict[str, float]:
        return {
            name: float(values[np.isfinite(values)][-1])
            for (name, unit), values in self._signals.items()
            if unit == signals.METRIC and np.isfinite(values).any()
        }

    def per_step(self, values: Floats, slices: Floats) -> float:
        """`slices` says how much of each slice counts, from 0 to 1."""
        steps = float(self.steps @ slices)
        return float(values @ slices) / steps if steps else 0.0

    def between(self, start: float, end: float) -> Floats:
        """How much of each slice of training lies in this time."""
        overlap = np.minimum(self.ends, end) - np.maximum(self.starts, start)
        shares: Floats = np.clip(overlap / np.maximum(self.lengths, 1e-9), 0, 1) * self.training
        return shares

    @cached_property
    def training(self) -> Floats:
        """1 for the slices that are judged: not the start-up, the end, or a suspension."""
        chosen = (self.steps > 0) & (self.signal(signals.SUSPENDED) == 0)
        learns = np.flatnonzero(self.total(self.of(Part.OPTIMIZER)))
        # Steps before the first update, as of a baseline's predictions, are start-up too.
        first = learns[0] if len(learns) and self.steps[learns].sum() > self.steps.sum() / 4 else 0
        chosen[: first + 1] = False
        return np.where(chosen, 1.0, 0.0)

    @cached_property
    def stepping(self) -> Floats:
        """Seconds by slice in steps and between them, less evaluation and saves."""
        pauses = self.total(self.of(Part.EVALUATION, Part.CHECKPOINT))
        rest: Floats = np.maximum(self.lengths - pauses, 0)
        return rest

    @property
    def own(self) -> Mask:
        """The rows of the rank's own useful work, without its waits for peers."""
        return self.of(*PASSES, Part.OTHER) & ~self.blamed


def _signals(profile: native.Profile) -> dict[tuple[str, str], Floats]:
    values = np.full((len(profile.signals), len(profile.slices)), np.nan)
    for index, each in enumerate(profile.slices):
        values[list(each.signal), index] = each.signal_value
    return {(s.name, s.unit): row for s, row in zip(profile.signals, values, strict=True)}


def _table(profile: native.Profile, stacks: list[Stack]) -> tuple[list[Row], Floats, Floats]:
    """Timers say how long each phase took, and samples how that time divides."""
    paths = [tuple(filter(None, path.split(phases.SEPARATOR))) for path in profile.phases]
    size = len(profile.slices)
    timed = np.zeros((len(paths), size))
    numbers: dict[tuple[int, int, int], int] = {}
    cells: list[tuple[int, int, int, float]] = []
    for index, each in enumerate(profile.slices):
        timed[list(each.phase), index] = each.phase_seconds
        keys = zip(each.sample_phase, each.sample_state, each.sample_stack, strict=True)
        for key, count, duration in zip(keys, each.sample_count, each.sample_seconds, strict=True):
            cells.append((numbers.setdefault(key, len(numbers)), index, count, duration))
    # A phase that no sample met still has its time.
    for phase in sorted(set(range(len(paths))) - {phase for phase, _, _ in numbers}):
        numbers[phase, 0, 0] = len(numbers)
    counts, sampled = np.zeros((2, len(numbers), size))
    for row, index, count, duration in cells:
        counts[row, index], sampled[row, index] = count, duration

    phase_of = np.array([phase for phase, _, _ in numbers], np.int64)
    by_phase = np.zeros(timed.shape)
    np.add.at(by_phase, phase_of, sampled)
    _share_out_marks(paths, timed, by_phase)
    seconds = sampled.copy()
    for phase, path in enumerate(paths):
        if path not in ((phases.WORKER,), (phases.THREAD,)):
            seconds[phase_of == phase] = _shares(sampled[phase_of == phase]) * timed[phase]
    rows = [Row(_part(paths[p], state), paths[p], state, stacks[s]) for p, state, s in numbers]
    return rows, seconds, counts


def _share_out_marks(paths: list[tuple[str, ...]], timed: Floats, sampled: Floats) -> None:
    """Passes that a script marks are not timed. Gives them their share of the outer phase."""
    for outer, path in enumerate(paths):
        marks = [(*path, name) for name in (phases.FORWARD, phases.BACKWARD)]
        family = [outer, *(n for n, other in enumerate(paths) if other in marks)]
        is_untimed = ((sampled[family[1:]] > 0) & (timed[family[1:]] == 0)).any(axis=0)
        if is_untimed.mean() > 0.2:
            timed[family] = _shares(sampled[family]) * timed[family].sum(axis=0)


def _shares(sampled: Floats) -> Floats:
    """Each row's share of a phase, by slice. A slice with no sample copies the nearest one."""
    totals = sampled.sum(axis=0)
    seen = np.flatnonzero(totals)
    if not len(seen):
        return np.full(sampled.shape, 1 / len(sampled))
    nearest = seen[np.abs(np.arange(len(totals))[:, None] - seen).argmin(axis=1)]
    shares: Floats = sampled[:, nearest] / totals[nearest]
    return shares


def _part(path: tuple[str, ...], state: int) -> Part:
    part = next((part for part, phase in _PHASE_OF.items() if phase in path), Part.OTHER)
    if part is Part.OTHER and phases.INFERENCE in path:
        part = Part.FORWARD
    # Lightning calls its hooks from within the optimizer's step, each in a span.
    if part is Part.OPTIMIZER and path[-1].startswith(phases.SPAN):
        part = Part.OTHER
    return Part.FORWARD if state & DEVICE_BUSY and part in _HIDDEN_BY_A_DEVICE else part
