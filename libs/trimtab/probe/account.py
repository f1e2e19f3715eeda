"""Accounts for all the time of the thread that makes the steps, in slices of whole steps."""

import os
from collections import defaultdict, deque
from threading import get_ident, get_native_id, main_thread
from time import perf_counter_ns

from trimtab import signals
from trimtab.signals import Signal
from trimtab_core import phases, proc

_SLICE_NS = 400_000_000
# A neighbour on the core comes and goes within a slice.
_GAUGE_NS = 40_000_000
_MAX_UNSENT_SLICES = 10_000
# Summing these allocates nothing, so its time does not depend on the state of the job's heap.
_HALVES = (0.5,) * 2000
_STAGES = {phases.LOADING, phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER, phases.STEP}
_COUNTED = {
    phases.EVALUATION: signals.EVALUATIONS,
    phases.CHECKPOINT: signals.SAVES,
    phases.COMPILATION: signals.COMPILATIONS,
}


class Phase:
    """The blocks that are open, outermost first."""

    __slots__ = ("_children", "counted", "name", "names", "parent", "path")

    def __init__(self, parent: "Phase | None" = None, name: str = "") -> None:
        self.parent = parent or self
        self.name = name
        self.names: tuple[str, ...] = (*parent.names, name) if parent else ()
        self.path = phases.SEPARATOR.join(self.names)
        self.counted = _COUNTED.get(name)
        self._children: dict[str, Phase] = {}

    def child(self, name: str) -> "Phase":
        """A block inside one of its own kind changes nothing."""
        try:
            return self._children[name]
        except KeyError:
            found = self._children[name] = self if name in self.names else Phase(self, name)
            return found


class Slice:
    def __init__(self, start_ns: int) -> None:
        self.start_ns = self.end_ns = start_ns
        self.first_step = self.last_step = self.steps = 0
        self.spent_ns: defaultdict[str, int] = defaultdict(int)
        self.signals: dict[Signal, float] = {}


class Account:
    """Only the thread that makes the steps may enter and leave phases, so it takes no lock."""

    def __init__(self) -> None:
        self.thread = main_thread().ident or get_ident()
        self.native_thread = os.getpid()
        self._root = self.phase = Phase()
        # A phase that is too brief or too frequent to time. Samples carry it.
        self.mark = ""
        # The latest of `_STAGES` that has ended.
        self.after = ""
        self._since = self._cut_at = self._due_at = perf_counter_ns()
        self.open = Slice(self._since)
        self.closed: deque[Slice] = deque(maxlen=_MAX_UNSENT_SLICES)
        self._steps = 0
        self._counted_in: dict[Signal, int] = {}
        self._on_core_ns, self._run_queue_ns = self.read_scheduling()

    def follow_this_thread(self) -> None:
        self.thread, self.native_thread = get_ident(), get_native_id()
        self._on_core_ns, self._run_queue_ns = self.read_scheduling()

    def enter(self, name: str) -> bool:
        """Opens a phase. Returns False if one of this name is open already."""
        outer = self.phase
        inner = outer.child(name)
        if inner is outer:
            return False
        now = perf_counter_ns()
        since, self._since, self.phase = self._since, now, inner
        self.open.spent_ns[outer.path] += now - since
        if inner.counted is not None:
            self._count_once(inner.counted)
        return True

    def leave(self, name: str) -> None:
        inner = self.phase
        outer = inner.parent
        if inner.name != name:
            outer = self._root
            for other in inner.names:
                outer = outer if other == name else outer.child(other)
        now = perf_counter_ns()
        since, self._since, self.phase = self._since, now, outer
        self.open.spent_ns[inner.path] += now - since
        if name in _STAGES:
            self.after = name

    def reassign(self, name: str, duration_ns: int) -> None:
        """Moves the time that has just passed to this phase."""
        outer, spent = self.phase, self.open.spent_ns
        inner = outer.child(name)
        spent[outer.path] -= duration_ns
        spent[inner.path] += duration_ns
        if inner.counted is not None:
            self._count_once(inner.counted)

    def count(self, signal: Signal, value: float) -> None:
        counted = self.open.signals
        counted[signal] = combined(signal.combine, counted.get(signal), value)

    def end_step(self, number: int, work: float, now: int) -> None:
        """The first step ends a slice of its own, which holds the start-up."""
        current = self.open
        if not current.steps:
            current.first_step = number
        current.last_step = number
        current.steps += 1
        self._steps += 1
        if work:
            self.count(signals.WORK, work)
            self.count(signals.WORK_SQUARED, work * work)
        if now >= self._due_at:
            self._due_at = now + _GAUGE_NS
            self._gauge()
            if now >= self._cut_at:
                self.cut()

    def _gauge(self) -> None:
        seconds = max(1, min(_gauge_ns(), _gauge_ns(), _gauge_ns())) / 1e9
        self.count(signals.GAUGE, seconds)
        self.count(signals.GAUGES, 1)
        self.count(signals.TOP_SPEED, 1 / seconds)

    def cut(self) -> None:
        ran, waited = self.read_scheduling()
        self.count(signals.ON_CORE, max(0, ran - self._on_core_ns) / 1e9)
        self.count(signals.RUN_QUEUE, max(0, waited - self._run_queue_ns) / 1e9)
        self._on_core_ns, self._run_queue_ns = ran, waited
        now = perf_counter_ns()
        done, since = self.open, self._since
        self.open, self._since, self._cut_at = Slice(now), now, now + _SLICE_NS
        done.spent_ns[self.phase.path] += now - since
        done.end_ns = now
        self.closed.append(done)

    def so_far(self) -> Slice:
        """A copy of the open slice, for another thread. A long pause must not go unreported."""
        current, now = self.open, perf_counter_ns()
        copy = Slice(current.start_ns)
        vars(copy).update(vars(current), end_ns=now)
        copy.spent_ns, copy.signals = current.spent_ns.copy(), current.signals.copy()
        copy.spent_ns[self.phase.path] += now - self._since
        return copy

    def read_scheduling(self) -> tuple[int, int]:
        """The kernel's totals of the thread's time on a core, and of its wait for one."""
        totals = proc.read(f"/proc/self/task/{self.native_thread}/schedstat").split()
        return (int(totals[0]), int(totals[1])) if len(totals) == 3 else (0, 0)

    def _count_once(self, signal: Signal) -> None:
        if self._counted_in.get(signal) != self._steps:
            self._counted_in[signal] = self._steps
            self.count(signal, 1)


def _gauge_ns() -> int:
    """Times about 8 microseconds of work that no tracer slows, on the core that makes the steps.

    The least of a few readings leaves out cold caches and preemption. Saved runs are compared by
    it, so the work must stay the same from release to release.
    """
    began = perf_counter_ns()
    sum(_HALVES)
    return perf_counter_ns() - began


def combined(how: str, earlier: float | None, later: float) -> float:
    if earlier is None or how == "last":
        return later
    return earlier + later if how == "sum" else max(earlier, later)
