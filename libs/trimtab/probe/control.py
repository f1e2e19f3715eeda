"""Decides which switches are on for this rank. Limits are kept here, and hold without a service."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.probe.capture import Capture, Capturer
from trimtab.probe.heartbeat import Heartbeat
from trimtab.probe.recorder import Recorder
from trimtab_core.switches import SWITCHES

# The opening trace is on while this many steps have been made. The first few are never typical.
_OPENING_TRACE = range(10, 22)


class Order(NamedTuple):
    """One switch as switch-service has set it, for this rank."""

    name: str
    # The job's uid and the switch's revision.
    origin: str
    on: bool
    has_limits: bool
    seconds_left: float | None
    steps: int


@dataclass
class _Setting:
    on: bool
    # Empty unless the service set it.
    origin: str = ""
    has_limits: bool = False
    deadline: float | None = None
    steps_left: int | None = None
    # Steps are counted from a boundary, so that each traced step is whole.
    counting: bool = False

    def is_on(self, now: float) -> bool:
        in_time = self.deadline is None or now < self.deadline
        in_steps = self.steps_left is None or (self.counting and self.steps_left > 0)
        return self.on and in_time and in_steps


class Control:
    """The probe's thread gives it orders, and the training thread calls it between steps."""

    def __init__(
        self,
        recorder: Recorder,
        capturer: Capturer,
        heartbeat: Heartbeat,
        on_finished: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._recorder = recorder
        self._capturer = capturer
        self._on_finished = on_finished
        self._clock = clock
        # Re-entrant, since a signal handler may end a step or the job in the middle of a call.
        self._lock = threading.RLock()
        self._settings: dict[str, _Setting] = {}
        self._revision = 0
        self._heartbeat = heartbeat
        self._steps_made = 0 if heartbeat.auto_trace else _OPENING_TRACE.stop
        self.refresh()

    def follow_service(
        self, revision: int, orders: Iterable[Order], capture: Capture | None = None
    ) -> None:
        with self._lock:
            for name, origin, on, has_limits, seconds_left, steps in orders:
                known = self._settings.get(name)
                # The same setting seen again, after a reconnection, keeps its count and deadline.
                if known is None or known.origin != origin:
                    deadline = None if seconds_left is None else self._clock() + seconds_left
                    steps_left = steps if on and steps else None
                    self._settings[name] = _Setting(on, origin, has_limits, deadline, steps_left)
            if capture is not None:
                self._capturer.request(capture)
            self._revision = revision
            self.refresh()

    def follow_file(self, values: Mapping[str, bool], *, changed: Collection[str]) -> None:
        """The file can state no limits, so it overrides a limited setting only when it changes."""
        with self._lock:
            for name, on in values.items():
                known = self._settings.get(name)
                if known is None or name in changed or not known.has_limits:
                    self._settings[name] = _Setting(on)
            self.refresh()

    def turn_all_off(self) -> None:
        with self._lock:
            self._settings.clear()
            self.skip_opening()

    def skip_opening(self) -> None:
        with self._lock:
            self._steps_made = _OPENING_TRACE.stop
            self.refresh()

    def progress(self) -> tuple[int, list[str]]:
        """The revision that this rank follows, and the switches whose steps it has used up."""
        with self._lock:
            return self._revision, [n for n, each in self._settings.items() if each.steps_left == 0]

    def seconds_to_next_expiry(self) -> float | None:
        with self._lock:
            now = self._clock()
            deadlines = (each.deadline for each in self._settings.values())
            return min((at - now for at in deadlines if at is not None and at > now), default=None)

    def refresh(self, *, step_ended: bool = False) -> None:
        with self._lock:
            now = self._clock()
            settings = self._settings
            on = frozenset(n for n, s in settings.items() if s.is_on(now))
            if self._steps_made in _OPENING_TRACE:
                on = frozenset(SWITCHES)
            self._recorder.set_switches(on)
            self._heartbeat.note_tracing(len(on) == len(SWITCHES), step_ended=step_ended)
            waiting = (
                self._capturer.is_busy
                or any(s.steps_left for s in settings.values())
                or self._steps_made < _OPENING_TRACE.stop
            )
            self._recorder.at_boundary = self._at_boundary if waiting else None

    def _at_boundary(self, step_ended: bool) -> None:
        self._capturer.at_boundary(self._recorder.step_number, step_ended)
        finished = False
        with self._lock:
            self._steps_made += step_ended
            for setting in self._settings.values():
                if setting.steps_left:
                    if setting.counting and step_ended:
                        setting.steps_left -= 1
                        finished |= setting.steps_left == 0
                    setting.counting = True
            self.refresh(step_ended=step_ended)
        if finished:
            self._on_finished()
