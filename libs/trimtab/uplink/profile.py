"""One rank's whole run, in a size that does not grow with it."""

import bisect
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab.probe.account import combined
from trimtab.probe.channel import Message
from trimtab.signals import Signal
from trimtab_core import phases
from trimtab_core.frames import Frame
from trimtab_protos.native import collector as native

Stack = tuple[int, ...]
# The phase's path, the state and the stack.
_SampleKey = tuple[str, int, Stack]

_MAX_SLICES = 56
_MAX_ROWS_IN_A_SLICE = 200
_MAX_BYTES = 2**20
_MAX_FRAMES = 50_000
_MAX_SIGNALS = 256
_KEPT_SAMPLES = 300
# Slices of about this age, and younger, are the last to be merged.
_RECENT_NS = 5 * 10**9


@dataclass
class _Slice:
    start_ns: int = 0
    end_ns: int = 0
    first_step: int = 0
    last_step: int = 0
    steps: int = 0
    spent_ns: Counter[str] = field(default_factory=Counter)
    signals: dict[Signal, float] = field(default_factory=dict)
    counts: Counter[_SampleKey] = field(default_factory=Counter)
    sampled_ns: Counter[_SampleKey] = field(default_factory=Counter)

    def count(self, signal: Signal, value: float) -> None:
        if signal in self.signals or len(self.signals) < _MAX_SIGNALS:
            self.signals[signal] = combined(signal.combine, self.signals.get(signal), value)

    def take_in(self, later: "_Slice") -> None:
        self.end_ns, self.last_step = later.end_ns, later.last_step
        self.steps += later.steps
        self.spent_ns.update(later.spent_ns)
        self.counts.update(later.counts)
        self.sampled_ns.update(later.sampled_ns)
        for signal, value in later.signals.items():
            self.count(signal, value)


class RankProfile:
    def __init__(self, launched_ns: int) -> None:
        self._launched_ns = launched_ns
        self._slices: list[_Slice] = []
        self._open = _Slice()
        self._frames: list[Frame] = []
        self._numbers: dict[Frame, int] = {}
        # Our number for each of the rank's frames.
        self._renumbered: list[int] = []
        self._modes: list[Message] = []
        self._max_rows = _MAX_ROWS_IN_A_SLICE
        # The rank's latest samples: when, and whether it was waiting for data.
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_KEPT_SAMPLES)
        self._from_workers: deque[tuple[int, int, _SampleKey]] = deque(maxlen=50 * _KEPT_SAMPLES)

    def add(self, records: Message) -> None:
        """Take in what a probe has sent."""
        self._renumbered += self.number(records["frames"])
        for plain in records["slices"]:
            self._slices.append(self._with_open_samples(plain))
            self._open = _Slice()
        self._open = self._with_open_samples(records["open_slice"] or {})
        for time_ns, duration_ns, path, state, stack in records["samples"]:
            self._add_sample(
                time_ns, duration_ns, (path, state, _renumber(stack, self._renumbered))
            )
            if path != phases.THREAD:
                self._recent.append((time_ns, phases.LOADING in path))
        self._add_awaited_workers()
        self._thin(self._open)
        self._modes = records["modes"]
        while len(self._slices) > _MAX_SLICES:
            self._merge_two()

    def number(self, frames: Iterable[Sequence[Any]]) -> list[int]:
        """Our numbers for a process's frames, with -1 for a frame that does not fit."""
        numbers = []
        for frame in map(Frame._make, frames):
            if frame not in self._numbers and len(self._frames) < _MAX_FRAMES:
                self._numbers[frame] = len(self._frames)
                self._frames.append(frame)
            numbers.append(self._numbers.get(frame, -1))
        return numbers

    def add_from_worker(self, samples: Iterable[Sequence[Any]], numbers: Sequence[int]) -> None:
        self._from_workers += (
            (time_ns, duration_ns, (phases.WORKER, state, _renumber(stack, numbers)))
            for time_ns, duration_ns, path, state, stack in samples
            if path != phases.THREAD
        )

    def count(self, signal: Signal, value: float) -> None:
        """Counts a signal that is measured from outside the rank."""
        if self._slices:
            self._slices[-1].count(signal, value)

    def fill(self, profile: native.Profile, clock_offset_ns: int) -> None:
        while True:
            _Encoder(profile, self._frames).encode(
                [*self._slices, *[self._open] * bool(self._open.end_ns)],
                [m | {"stack": _renumber(m["stack"], self._renumbered)} for m in self._modes],
                clock_offset_ns,
            )
            profile.launched_ns = self._launched_ns + clock_offset_ns
            if profile.ByteSize() <= _MAX_BYTES or self._max_rows == 1:
                return
            self._max_rows //= 2
            for each in (*self._slices, self._open):
                self._thin(each)
            profile.Clear()

    def _add_sample(self, time_ns: int, duration_ns: int, key: _SampleKey) -> None:
        index = bisect.bisect_left(self._slices, time_ns, key=lambda each: each.end_ns)
        holder = self._slices[index] if index < len(self._slices) else self._open
        holder.counts[key] += 1
        holder.sampled_ns[key] += duration_ns

    def _add_awaited_workers(self) -> None:
        """Keeps only those samples of loader workers that were taken while the rank waited."""
        recent = list(self._recent) if self._from_workers else []
        for _ in range(len(self._from_workers)):
            sample = self._from_workers.popleft()
            index = bisect.bisect_left(recent, (sample[0],))
            if index == len(recent):
                self._from_workers.append(sample)
            elif recent[index][1]:
                self._add_sample(*sample)

    def _with_open_samples(self, plain: Message) -> _Slice:
        signals = {Signal(*signal): value for signal, value in plain.get("signals", ())}
        fields: Message = plain | {"spent_ns": Counter(plain.get("spent_ns")), "signals": signals}
        return _Slice(**fields, counts=self._open.counts, sampled_ns=self._open.sampled_ns)

    def _merge_two(self) -> None:
        """Merges the two slices that are shortest for their age, but never the first or last."""
        slices, now = self._slices, self._slices[-1].end_ns
        old = (now - slices[1].start_ns) / 4

        def cost(index: int) -> float:
            end = slices[index + 1].end_ns
            return (end - slices[index].start_ns) / min(now - end + _RECENT_NS, old + 1)

        index = min(range(1, len(slices) - 2), key=cost)
        slices[index].take_in(slices.pop(index + 1))
        self._thin(slices[index])

    def _thin(self, piece: _Slice) -> None:
        """The lightest stacks lose their innermost frames, a library's before the user's."""
        while len(piece.counts) > self._max_rows:
            lightest = sorted((k for k in piece.counts if k[2]), key=piece.sampled_ns.__getitem__)
            if not lightest:
                return
            for key in lightest[: 1 + len(piece.counts) - self._max_rows * 3 // 4]:
                path, state, stack = key
                own = [n for n, each in enumerate(stack, 1) if not self._frames[each].library]
                shorter = (path, state, stack[: min(own[-1] + 1 if own else 0, len(stack) - 1)])
                piece.counts[shorter] += piece.counts.pop(key)
                piece.sampled_ns[shorter] += piece.sampled_ns.pop(key)


def _renumber(stack: Iterable[int], numbers: Sequence[int]) -> Stack:
    return tuple(number for each in stack if (number := numbers[each]) >= 0)


class _Encoder:
    def __init__(self, profile: native.Profile, frames: Sequence[Frame]) -> None:
        self._profile = profile
        self._frames = frames
        self._frame_numbers: dict[int, int] = {}
        self._stacks: dict[Stack, int] = {(): 0}

    def encode(self, slices: Iterable[_Slice], modes: Iterable[Message], offset_ns: int) -> None:
        paths: dict[str, int] = {}
        signals: dict[Signal, int] = {}
        for each in slices:
            self._profile.slices.add(
                start_ns=each.start_ns + offset_ns,
                end_ns=each.end_ns + offset_ns,
                first_step=each.first_step,
                last_step=each.last_step,
                steps=each.steps,
                phase=[paths.setdefault(path, len(paths)) for path in each.spent_ns],
                phase_seconds=[max(0, ns) / 1e9 for ns in each.spent_ns.values()],
                signal=[signals.setdefault(signal, len(signals)) for signal in each.signals],
                signal_value=each.signals.values(),
                sample_phase=[paths.setdefault(path, len(paths)) for path, _, _ in each.counts],
                sample_state=[state for _, state, _ in each.counts],
                sample_stack=[self._stack(stack) for _, _, stack in each.counts],
                sample_count=each.counts.values(),
                sample_seconds=[each.sampled_ns[key] / 1e9 for key in each.counts],
            )
        self._profile.phases.extend(paths)
        for signal in signals:
            self._profile.signals.add(**signal._asdict())
        for mode in modes:
            self._profile.modes.add(**mode | {"stack": self._stack(mode["stack"])})

    def _stack(self, stack: Stack) -> int:
        if stack not in self._stacks:
            self._profile.stack_parent.append(self._stack(stack[:-1]))
            if stack[-1] not in self._frame_numbers:
                self._frame_numbers[stack[-1]] = len(self._frame_numbers)
                self._profile.frames.add(**self._frames[stack[-1]]._asdict())
            self._profile.stack_frame.append(self._frame_numbers[stack[-1]])
            self._stacks[stack] = len(self._stacks)
        return self._stacks[stack]
