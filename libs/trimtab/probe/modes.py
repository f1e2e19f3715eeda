"""The debug modes that have been turned on, when, and by which line."""

import sys
from typing import Any

from trimtab.probe.frames import FrameTable
from trimtab.probe.recorder import Recorder

_MAX_MODES = 20


class Modes:
    def __init__(self, recorder: Recorder, frames: FrameTable) -> None:
        self._recorder = recorder
        self._frames = frames
        self._modes: dict[str, dict[str, Any]] = {}

    def switch(self, name: str, on: bool, cure: str, modules: tuple[str, ...]) -> None:
        """A mode that goes on and off in every step, as around a backward pass, has stayed on."""
        step, known = self._recorder.step_number, self._modes.get(name)
        if not on:
            if known is not None and known["last_step"] is None:
                known["last_step"] = step
        elif known is not None and (known["last_step"] or step) >= step - 1:
            known["last_step"] = None
        elif known is not None or len(self._modes) < _MAX_MODES:
            self._modes[name] = {
                "name": name,
                "cure": cure,
                "modules": modules,
                "stack": self._frames.stack(sys._getframe()),
                "first_step": step,
                "last_step": None,
            }

    def all(self) -> list[dict[str, Any]]:
        return [mode.copy() for mode in list(self._modes.values())]
