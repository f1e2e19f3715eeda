"""Where a thread that has stopped making steps is, and whether it is doing anything."""

from typing import Any

from trimtab.probe.frames import OUR_FOLDERS
from trimtab.probe.recorder import Recorder
from trimtab.probe.threads import frames_from, top_frames
from trimtab_core import phases

_MAX_FRAMES = 60
_MAX_LINE_CHARACTERS = 400
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"


class StallWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._place: object = None
        self._still_since_ns = 0

    def describe(self, since_ns: int, now_ns: int) -> dict[str, Any]:
        """The fields of a Stall message. The thread is not interrupted."""
        recorder = self._recorder
        top = top_frames().get(recorder.account.thread)
        frames = [
            (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            for frame in frames_from(top, 2 * _MAX_FRAMES)
            if not frame.f_code.co_filename.startswith(OUR_FOLDERS)
        ][:_MAX_FRAMES]
        # A loop that polls or spins moves between the lines of its innermost function.
        counts = (since_ns, recorder.collectives, recorder.activity)
        place = (counts, [name for *_, name in frames[:1]], frames[1:])
        if place != self._place:
            is_first_look = self._still_since_ns < since_ns
            self._place, self._still_since_ns = place, since_ns if is_first_look else now_ns
        return {
            "seconds": (now_ns - since_ns) / 1e9,
            "still_seconds": (now_ns - self._still_since_ns) / 1e9,
            "step": recorder.step_number,
            "collectives": recorder.collectives,
            "in_collective": any(file.endswith(_COLLECTIVES_FILE) for file, *_ in frames),
            "in_checkpoint": phases.CHECKPOINT in recorder.account.phase.names,
            "stack": [_shown(*frame) for frame in reversed(frames)],
        }


def _shown(file: str, line: int, function: str) -> str:
    """Without the line's text, which may hold a secret and would reach every reader of events."""
    text = f"{file}:{line} in {function}"
    return text[:_MAX_LINE_CHARACTERS].encode(errors="replace").decode()
