"""Works out why a job showed no steps, from the Pythons that its command started."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import trimtab

# With this on its PYTHONPATH, a Python loads the probe.
PROBE_FOLDER = str(Path(trimtab.__file__).with_name("_autoload"))
_PYTHON = re.compile(r"python(\d)?(?:\.(\d+))?t?")
_IGNORES_ENVIRONMENT = re.compile(r"-[A-Zbdiqsuv]*[EIS][A-Zbdiqsuv]*")
_NO_LOOP = (
    "no steps were seen, so there is no verdict. Trimtab finds the loops of PyTorch and JAX; in "
    "any other, put `with trimtab.init().step():` around each step."
)


class Pythons:
    def __init__(self, command: Sequence[str]) -> None:
        program = os.path.realpath(shutil.which(command[0]) or command[0])
        self._reason = _reason(program, command[1:], None)

    def look(self, pids: Iterable[int]) -> None:
        for pid in pids if self._reason in ("", _NO_LOOP) else ():
            with suppress(OSError):
                if reason := _reason(*_read(pid)):
                    self._reason = reason
                    return

    def why_no_steps(self) -> list[str]:
        """The reason, or none for a command that ran no Python script and so has no verdict."""
        return [self._reason] if self._reason else []


def why_unprobed(pids: Iterable[int]) -> str:
    """Why these processes run a script without the probe, if they do.

    A Python that has the probe may start helpers that lack it, such as compilers, so those pass.
    """
    found = ""
    for pid in pids:
        with suppress(OSError):
            program, arguments, variables = _read(pid)
            if (reason := _reason(program, arguments, variables)) not in ("", _NO_LOOP):
                is_a_script = any(word == "-m" or word.endswith(".py") for word in arguments)
                found = reason if is_a_script else found
            elif _PYTHON.fullmatch(Path(program).name):
                return ""
    return found


def _read(pid: int) -> tuple[str, list[str], str]:
    """A process's program, its arguments, and the variables that it started with."""
    process = Path(f"/proc/{pid}")
    words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    variables = os.fsdecode((process / "environ").read_bytes())
    return str((process / "exe").readlink()), words[1:], variables


def _reason(program: str, arguments: Sequence[str], variables: str | None) -> str:
    python = _PYTHON.fullmatch(Path(program).name)
    if python is None or "-c" in arguments[:2]:
        return ""
    unseen = "no steps were seen, so there is no verdict:"
    if python[2] and (int(python[1] or 3), int(python[2])) < (3, 10):
        return f"{unseen} the probe needs Python 3.10 or later, and this is {python[0]}."
    if arguments and _IGNORES_ENVIRONMENT.fullmatch(arguments[0]):
        return f"{unseen} `python {arguments[0]}` keeps the probe out. Leave that flag off."
    if variables and PROBE_FOLDER not in variables:
        return (
            f"{unseen} the command replaced PYTHONPATH, which carries the probe. Add to it "
            "instead, as in PYTHONPATH=src:$PYTHONPATH."
        )
    return _NO_LOOP
