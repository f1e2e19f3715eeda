"""Samples the stack of one thread from another, within a fixed share of a core.

A sample needs the interpreter lock. A thread that is running Python gives that up only after the
switch interval, 5 ms by default, by which time it is usually in its next tensor operation, and that
would get the blame. So the interval is short while we sleep, unless the job has other busy threads,
which are all that could notice.
"""

import random
import resource
import sys
from collections import deque
from collections.abc import Callable, Collection
from time import clock_gettime_ns, perf_counter_ns, process_time_ns, thread_time_ns

from trimtab import signals
from trimtab.probe.account import Account
from trimtab.probe.frames import FrameTable
from trimtab.probe.threads import top_frames
from trimtab_core import phases
from trimtab_core.frames import AFTER_BACKWARD, AFTER_FORWARD, DEVICE_BUSY, INTERPRETING, LOOPING

# A sample: when it was taken, for how long it stands, its phase's path, state and frames.
Sample = tuple[int, int, str, int, tuple[int, ...]]

_CORE_SHARE = 0.0045
_QUICK_SECONDS = 0.02
_SLOW_SECONDS = 0.1
_LONGEST_SECONDS = 0.25
_QUICK_AT_FIRST_NS = 120 * 10**9
_SHORT_SWITCH_SECONDS = 1e-4
_OTHERS_BUSY_FOR_NS = 10**9
# We slept, waited for the lock in vain, asked for it, and waited again.
_WAITS_IF_LOCK_WAS_HELD = 3
_BRIEF_NS = 30_000
_SUSPENDED_NS = 2 * 10**9
_STATE_AFTER = {phases.FORWARD: AFTER_FORWARD, phases.BACKWARD: AFTER_BACKWARD}
_MAX_UNSENT = 100_000


class Sampler:
    def __init__(self, account: Account, ours: Collection[int]) -> None:
        """`ours` are Trimtab's own threads."""
        self.frames = FrameTable()
        self.samples: deque[Sample] = deque(maxlen=_MAX_UNSENT)
        self.is_device_busy: Callable[[], bool] | None = None
        self._account = account
        self._ours = ours
        # Our own generator: drawing from the global one would change the program's random numbers.
        self._random = random.Random()
        self._started_ns = self._sampled_ns = 0
        self._process_ns = process_time_ns()
        self._cost_ns = self._own_ns = 0
        self._usual_switch_seconds = sys.getswitchinterval()
        # For each other thread: where it last was, and until when it counts as busy.
        self._places: dict[int, tuple[tuple[int, int], int]] = {}
        self._others_busy_until = 0
        self._waits = 0

    def start(self) -> None:
        """Call this in the thread that will take the samples."""
        self._started_ns = self._sampled_ns = perf_counter_ns()
        self._usual_switch_seconds = sys.getswitchinterval()

    def seconds_to_next(self, *, quickly: bool) -> float:
        """The pause is uneven, so that samples cannot fall into step with the job's rhythm."""
        quickly |= self._sampled_ns - self._started_ns < _QUICK_AT_FIRST_NS
        least = _QUICK_SECONDS if quickly else _SLOW_SECONDS
        affordable = min(self._cost_ns / 1e9 / _CORE_SHARE, _LONGEST_SECONDS)
        return max(least, affordable) * self._random.uniform(0.7, 1.3)

    def before_sleep(self) -> None:
        # What the last waking cost, the kernel's part included. One slow waking counts little.
        spent, usual = thread_time_ns() - self._own_ns, self._cost_ns or 100_000
        self._cost_ns = usual + (min(spent, 2 * usual) - usual) // 16
        self._own_ns += spent
        self._waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        if self._sampled_ns > self._others_busy_until:
            sys.setswitchinterval(min(_SHORT_SWITCH_SECONDS, self._usual_switch_seconds))

    def restore_switch_interval(self) -> None:
        """Also takes up an interval that the job has set meanwhile."""
        if abs(sys.getswitchinterval() - _SHORT_SWITCH_SECONDS) < 2e-6:
            sys.setswitchinterval(self._usual_switch_seconds)
        else:
            self._usual_switch_seconds = sys.getswitchinterval()

    def sample(self) -> None:
        """Call this first thing on waking."""
        self.restore_switch_interval()
        account, tops = self._account, top_frames()
        path = account.phase.child(account.mark).path if account.mark else account.phase.path
        waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - self._waits
        state = INTERPRETING if waits >= _WAITS_IF_LOCK_WAS_HELD else 0
        if phases.STEP in account.phase.names:
            state |= _STATE_AFTER.get(account.after, 0)
        now = perf_counter_ns()
        elapsed, self._sampled_ns = now - self._sampled_ns, now
        top = tops.pop(account.thread, None)
        stack = self.frames.stack(top) if top else ()
        if top and not state & INTERPRETING and self.frames.is_in_a_loop(top):
            state |= LOOPING * self._has_returned()
        if self._was_suspended(elapsed):
            account.count(signals.SUSPENDED, elapsed / 1e9)
            return
        places = {t: (id(f.f_code), f.f_lasti) for t, f in tops.items() if t not in self._ours}
        seen = {}
        for thread, place in places.items():
            known, busy_until = self._places.get(thread, (place, 0))
            if known != place:
                self._others_busy_until = busy_until = now + _OTHERS_BUSY_FOR_NS
            seen[thread] = place, busy_until
            if now < busy_until and state & INTERPRETING:
                other = self.frames.stack(tops[thread])
                self.samples.append((now, elapsed, phases.THREAD, state, other))
        self._places = seen
        if self.is_device_busy is not None and self.is_device_busy():
            state |= DEVICE_BUSY
        if stack:
            self.samples.append((now, elapsed, path, state, stack))

    def _has_returned(self) -> bool:
        """Whether the sampled thread is idle, as when a tiny call has ended and wants the GIL."""
        # The thread's CPU clock, as Linux numbers it. `pthread_getcpuclockid` crashes once it ends.
        clock = (~self._account.native_thread << 3) | 6
        try:
            used, until = clock_gettime_ns(clock), perf_counter_ns() + _BRIEF_NS
            while perf_counter_ns() < until:
                pass
            return clock_gettime_ns(clock) - used < _BRIEF_NS / 2
        except OSError:
            return False

    def _was_suspended(self, elapsed_ns: int) -> bool:
        """Whether the process stood still. A call that kept the GIL would have used a core."""
        before, self._process_ns = self._process_ns, process_time_ns()
        return elapsed_ns >= _SUSPENDED_NS and self._process_ns - before < elapsed_ns / 10
