"""Gives each moment at which a GPU stands idle a reason."""

import re
from collections.abc import Collection, Iterator
from enum import StrEnum

import numpy as np

from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.gpu.activities import Activities, Role
from trimtab_analysis.gpu.intervals import Intervals
from trimtab_analysis.gpu.steps import MARKING, PHASES
from trimtab_analysis.traces.spans import CHECKPOINT, LOADER

_COPYING = re.compile("memcpy", re.IGNORECASE)
# A copy to or from pageable memory waits for the work before it, and so does freeing memory.
_BLOCKING = re.compile(r"synchronize|memcpy|free(host)?(_v\d)?$", re.IGNORECASE)
# By the two clocks, a wait may end this many seconds before the work that it waits for.
_CLOCK_ERROR = 5e-6


class Reason(StrEnum):
    """The fields of the message `IdleReasons`, which says what each means."""

    DATA_LOADER = "data_loader"
    CHECKPOINT = "checkpoint"
    COPIES = "copies"
    SYNCHRONIZATION = "synchronization"
    LAUNCHES = "launches"
    QUEUED = "queued"
    UNKNOWN = "unknown"


# The GPU waited for the host, which was neither loading nor saving.
STARVING = Reason.LAUNCHES, Reason.SYNCHRONIZATION, Reason.COPIES


class Idleness:
    """Judges a GPU's gaps by what the threads that drive it were doing."""

    def __init__(self, activities: Activities, busy: Intervals, threads: Collection[int]) -> None:
        self._activities = activities
        self._has_launches = bool((activities.launch >= 0).any())
        self._loading, self._saving = (
            activities.host.named(PHASES[phase], *MARKING).covering(lambda a: a.track in threads)
            for phase in (LOADER, CHECKPOINT)
        )
        blocking = activities.calls.named(_BLOCKING, Role.CALL)
        self._copying = blocking.covering(lambda a: a.track in threads and _COPYING.search(a.name))
        self._drained = _drained(busy, blocking.covering(lambda a: a.track in threads))

    def before_launch(self, gaps: Intervals) -> Intervals:
        """The parts of the gaps in which the call that launches the next work had not returned."""
        calls, launch = self._activities.calls, self.next_launch(gaps.ends)
        returned = np.full(len(launch), -np.inf)
        known = launch[launch >= 0]
        returned[launch >= 0] = calls.start[known] + calls.duration[known]
        if self._has_launches:
            # After the last work of the trace, nothing had been launched.
            returned[gaps.ends > self._activities.device.start[-1]] = np.inf
        is_late = returned > gaps.starts
        return Intervals(gaps.starts[is_late], np.minimum(returned, gaps.ends)[is_late])

    def next_launch(self, times: Floats) -> Ints:
        """For each time, the call that launched the next work; -1 if there is none."""
        following = np.searchsorted(self._activities.device.start, times)
        launch = self._activities.launch
        return np.where(following < len(launch), launch[np.minimum(following, len(launch) - 1)], -1)

    def waits_behind(self, moments: Floats) -> Floats:
        """For moments that are put down to synchronization, when the host was still waiting."""
        begun = np.searchsorted(self._drained.starts, moments, "right") - 1
        return self._drained.starts[begun] - 2 * _CLOCK_ERROR

    def reasons(self, gaps: Intervals, late: Intervals) -> Iterator[tuple[Reason, Intervals]]:
        """Divides the gaps, of which `late` is the part before launch. The first to apply holds."""
        is_launched = self.next_launch(gaps.ends) >= 0
        for reason, applies in (
            (Reason.DATA_LOADER, self._loading),
            (Reason.CHECKPOINT, self._saving),
            (Reason.COPIES, late & self._copying),
            (Reason.SYNCHRONIZATION, late & self._drained),
            (Reason.LAUNCHES, late),
            (Reason.QUEUED, Intervals(gaps.starts[is_launched], gaps.ends[is_launched])),
        ):
            yield reason, gaps & applies
            gaps -= applies
        yield Reason.UNKNOWN, gaps


def _drained(busy: Intervals, waits: Intervals) -> Intervals:
    """The idle time that follows from the host's waits for the device.

    Had the host not waited, it would have been that far ahead. So a wait explains the gap that
    begins within it, up to its own length, and the rest of that gap is the host's own slowness.
    """
    last = np.searchsorted(busy.ends, waits.ends + _CLOCK_ERROR, "right") - 1
    emptied = busy.ends[np.maximum(last, 0)]
    refilled = np.append(busy.starts, np.inf)[last + 1]
    waited = busy.seconds_before(emptied) - busy.seconds_before(waits.starts)
    drains = (last >= 0) & (waited > 0)
    return Intervals.merged(emptied[drains], np.minimum(emptied + waited, refilled)[drains])
