"""Where a thread that has stopped making steps is, and whether it is doing anything."""

import linecache
import sys
import traceback
from pathlib import Path

from trimtab._probe.recorder import Recorder
from trimtab._shared.messages import NativeMessage

_MAX_FRAMES = 60
_MAX_LINE_CHARACTERS = 400
_OUR_FOLDER = f"{Path(__file__).parent.parent}/"
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"


class StallWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._place: object = None
        self._still_since_ns = 0

    def describe(self, stall: NativeMessage, thread: int, since_ns: int, now_ns: int) -> None:
        """Fill in a Stall message. The thread is not interrupted, and pays nothing for this."""
        recorder = self._recorder
        top = sys._current_frames().get(thread)
        frames = [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in (traceback.walk_stack(top) if top else ())
            if not frame.f_code.co_filename.startswith(_OUR_FOLDER)
        ][:_MAX_FRAMES]
        # A loop that polls or spins moves between the lines of its innermost function.
        counts = (since_ns, recorder.collectives, recorder.activity)
        place = (counts, [name for *_, name in frames[:1]], frames[1:])
        if place != self._place:
            is_first_look = self._still_since_ns < since_ns
            self._place, self._still_since_ns = place, since_ns if is_first_look else now_ns
        stall.seconds = (now_ns - since_ns) / 1e9
        stall.still_seconds = (now_ns - self._still_since_ns) / 1e9
        stall.step = recorder.step_number
        stall.collectives = recorder.collectives
        stall.in_collective = any(file.endswith(_COLLECTIVES_FILE) for file, *_ in frames)
        stall.in_checkpoint = recorder.in_checkpoint
        stall.stack.extend(_shown(*frame) for frame in reversed(frames))


def _shown(file: str, line: int, function: str) -> str:
    source = linecache.getline(file, line).strip()
    text = f"{file}:{line} in {function}{': ' if source else ''}{source}"
    return text[:_MAX_LINE_CHARACTERS].encode(errors="replace").decode()
