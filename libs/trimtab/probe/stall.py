"""Where a thread that has stopped making steps is, and whether it is doing anything.

A launcher sees more from outside. This view tells it when to look, and is all that there is of a
rank that has no launcher, or that the launcher may not read.
"""

import re
from typing import Any

from trimtab.probe import flight_recorder
from trimtab.probe.frames import OUR_FOLDERS
from trimtab.probe.recorder import Recorder
from trimtab.probe.threads import frames_from, top_frames
from trimtab_core import phases, proc

_MAX_FRAMES = 60
_MAX_LINE_CHARACTERS = 400
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
# A whole dump holds the interpreter lock for some milliseconds, so a short pause gets none.
_DUMP_AFTER_NS = 8 * 10**9
_MOVED = re.compile(rb"[rw]char: (\d+)")
# A loop that logs while it waits moves fewer bytes than the first of these for a long time.
_BYTES_OF_MOVEMENT = 2**15
_BYTES_OF_WORK = 2**20
# A thread that is in one of these waits for a person or a request, compiles or profiles.
_EXCUSED = re.compile(
    r"/(pdb|bdb|code)\.py:\d+ in (interact|trace_dispatch)|in (_?do_wait_suspend|serve_forever)$"
    r"|/ipykernel/kernelapp\.py:\d+ in start\n(.*/(tornado|asyncio|selectors).*\n?)*\Z"
    r"|/_inductor/compile_fx\.py:\d+ in _?compile|/jax/_src/compiler\.py"
    r"|/torch/cuda/graphs\.py:\d+ in (capture_|instantiate|make_graphed_callables)"
    r"|/torch/profiler/|/trimtab/probe/capture\.py",
    re.MULTILINE,
)


class _Steady:
    """Times for how long a value has stayed the same within one stall."""

    def __init__(self) -> None:
        self._value: object = None
        self._since_ns = 0

    def for_ns(self, value: object, stalled_ns: int, now_ns: int) -> int:
        if self._since_ns < stalled_ns:
            self._since_ns = stalled_ns
        elif value != self._value:
            self._since_ns = now_ns
        self._value = value
        return now_ns - self._since_ns


class StallWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counts, self._place, self._work = _Steady(), _Steady(), _Steady()
        self._dumped_at: object = None

    def describe(self, since_ns: int, now_ns: int) -> dict[str, Any]:
        """The fields of a Stall message, with whole dumps once. The thread is not interrupted."""
        recorder, account = self._recorder, self._recorder.account
        top = top_frames().get(account.thread)
        frames = [
            _shown(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            for frame in frames_from(top, 2 * _MAX_FRAMES)
        ][::-1]
        stack = [each for each in frames if not each.startswith(OUR_FOLDERS)][-_MAX_FRAMES:]
        counts = (since_ns, recorder.collectives, recorder.activity, flight_recorder.read_counts())
        inactive_ns = self._counts.for_ns(counts, since_ns, now_ns)
        io = proc.read(f"/proc/self/task/{account.native_thread}/io")
        moved = sum(map(int, _MOVED.findall(io)))
        excused_at = now_ns if _EXCUSED.search("\n".join(frames)) else 0
        work = (counts, moved // _BYTES_OF_WORK, excused_at)
        # A loop that polls or spins moves between the lines of its innermost function.
        calls = (stack[:-1], [each.rpartition(" in ")[2] for each in stack[-1:]])
        place = (counts, calls, moved // _BYTES_OF_MOVEMENT, excused_at)
        is_dump_due = inactive_ns >= _DUMP_AFTER_NS and self._dumped_at != counts
        self._dumped_at = counts if is_dump_due else self._dumped_at
        return {
            "seconds": (now_ns - since_ns) / 1e9,
            "still_seconds": self._place.for_ns(place, since_ns, now_ns) / 1e9,
            "inactive_seconds": inactive_ns / 1e9,
            "worked_seconds": (now_ns - since_ns - self._work.for_ns(work, since_ns, now_ns)) / 1e9,
            "step": recorder.step_number,
            "collectives": recorder.collectives,
            "in_collective": phases.COMMUNICATION in account.phase.names
            or any(_COLLECTIVES_FILE in frame for frame in stack),
            "in_checkpoint": phases.CHECKPOINT in account.phase.names,
            "stack": stack,
            # None while the last ones still hold.
            "dumps": flight_recorder.read_dumps()
            if is_dump_due
            else (None if self._dumped_at == counts else []),
        }


def _shown(file: str, line: int, function: str) -> str:
    """Without the line's text, which may hold a secret and would reach every reader of events."""
    text = f"{file}:{line} in {function}"
    return text[:_MAX_LINE_CHARACTERS].encode(errors="replace").decode()
