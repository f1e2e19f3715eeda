"""Reads another process's Python stacks with py-spy, which neither pauses nor signals it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.probe.frames import OUR_FOLDERS
from trimtab_core.frame_text import library_of
from trimtab_core.frames import PYTHON, Frame

OURS = "trimtab"
_SECONDS = 10.0
# A read may fail if the process changes meanwhile, or has a variable that py-spy cannot show.
_TRIES = (("--locals",), ("--locals",), (), ())
_MAX_TEXT = 300
_RANK_VARIABLES = ("rank", "world_size", "i")


class UnreadableError(Exception):
    """Its text says why, in words that follow "because"."""


@dataclass(frozen=True)
class Stack:
    """One thread's. The values of variables may be secret, so only a hash of them is kept."""

    name: str = ""
    # The kernel's id of the thread. Python 3.10 does not keep it.
    tid: int | None = None
    holds_gil: bool = False
    # Outermost first. A frame's library is its package, and is empty for the user's own.
    frames: Sequence[Frame] = ()
    variables: int = 0
    # For each frame, those of its whole numbers that may tell the rank.
    numbers: Sequence[Mapping[str, int]] = field(default=(), compare=False)
    # The address of its own `Thread` object, and of the one whose end it waits for.
    address: int | None = None
    joins: int | None = None

    @property
    def own_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if not frame.library]


def read_stacks(pid: int) -> list[Stack]:
    """The oldest thread comes first."""
    beside_us = sysconfig.get_path("scripts"), str(Path(sys.executable).parent)
    folders = os.pathsep.join([*beside_us, *os.get_exec_path()])
    program = shutil.which("py-spy", path=folders) or "py-spy"
    command = [program, "dump", "--nonblocking", "--json", f"--pid={pid}"]
    for flags in _TRIES:
        try:
            # In a session of its own, so that the terminal's signals are for the job alone.
            done = subprocess.run(
                [*command, *flags],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
                start_new_session=True,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnreadableError(f"py-spy did not run: {error}") from None
        # The launcher reaps every child, so the exit status may be lost.
        if done.stdout.rstrip().endswith(b"]"):
            return [_stack(thread) for thread in reversed(json.loads(done.stdout))]
    if b"permission" in done.stderr.lower() or b"not permitted" in done.stderr:
        raise UnreadableError("the system forbids the launcher to read that process's memory")
    complaint = done.stderr.decode(errors="replace").partition("\n")[0]
    raise UnreadableError(f"py-spy could not read that process: {complaint[:_MAX_TEXT]}")


def _stack(thread: dict[str, Any]) -> Stack:
    frames: list[Frame] = []
    variables: list[object] = []
    numbers: list[dict[str, int]] = []
    objects: dict[str, int] = {}
    main_package = None
    for each in reversed(thread["frames"]):
        file, name = each["filename"][-_MAX_TEXT:], each["name"][-_MAX_TEXT:]
        function = name.rpartition(".")[2]
        library = OURS if file.startswith(OUR_FOLDERS) else library_of(file)
        if function == "_bootstrap" and file.endswith("multiprocessing/process.py"):
            # The frames above are the parent's, which a fork has copied.
            frames, variables, numbers = [], [], []
        # `python -m package` runs the user's own code, wherever that is installed.
        if frames and frames[-1].function == "_run_code" and library != "torch":
            main_package = library if library != PYTHON else None
        library = "" if library == main_package else library
        values = {one["name"]: one["repr"] or "" for one in each["locals"] or ()}
        if file.endswith("/threading.py") and "self" in values:
            objects[function] = next(one["addr"] for one in each["locals"] if one["name"] == "self")
        frames.append(Frame(function, file, each["line"], library, name))
        variables.append(None if library else tuple(values.values()))
        numbers.append({n: int(values[n]) for n in _RANK_VARIABLES if _is_rank(values.get(n, ""))})
    return Stack(
        (thread["thread_name"] or "")[:_MAX_TEXT],
        thread["os_thread_id"],
        thread["owns_gil"],
        frames,
        hash(tuple(filter(None, variables))),
        numbers,
        objects.get("_bootstrap"),
        objects.get("join"),
    )


def _is_rank(text: str) -> bool:
    return text.isdecimal() and len(text) < 7
