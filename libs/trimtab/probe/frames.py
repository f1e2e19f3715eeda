"""Turns a thread's frames into numbers, and tells the user's own code from libraries."""

import os
import re
import sys
from types import CodeType, FrameType

from trimtab.probe.bytecode import Bytecode
from trimtab.probe.threads import frames_from
from trimtab_core.frame_text import INSTALLED
from trimtab_core.frames import NATIVE, PYTHON, Frame

_OUR_PACKAGE = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
OUR_FOLDERS = (f"{_OUR_PACKAGE}/", f"{_OUR_PACKAGE}_core/", f"{_OUR_PACKAGE}_protos/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"  # noqa: PTH120
# Every layer of a PyTorch model is called through these.
_PLUMBING = ("_call_impl", "_wrapped_call_impl")
_ANONYMOUS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")
# torch.compile goes on under such a name after a graph break.
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")
_MAX_DEPTH = 250
_MAX_FRAMES = 20_000
_MAX_TEXT = 500
_HIDDEN = -1


class FrameTable:
    """A library's frame stands for its whole function, and the user's for one line."""

    def __init__(self) -> None:
        self._numbers: dict[Frame, int] = {}
        self._unsent: list[Frame] = []
        self._forget_codes()
        # `python -m package` runs the user's own code, wherever that is installed.
        main = getattr(sys.modules.get("__main__"), "__package__", None)
        self._main_package = (main or "").partition(".")[0]

    def stack(self, top: FrameType) -> tuple[int, ...]:
        """Frame numbers, outermost first. A compiled function that a user's line calls is last."""
        if len(self._codes) > _MAX_FRAMES:
            self._forget_codes()
        numbers: list[int] = []
        of_library, of_user = self._of_library, self._of_user
        for frame in frames_from(top, _MAX_DEPTH):
            code = id(frame.f_code)
            number = of_library.get(code)
            if number is None:
                number = of_user.get((code, frame.f_lasti))
                if number is None:
                    number = self._learn(frame)
                if not numbers and code not in of_library:
                    numbers += self._callee(frame)
            if number != _HIDDEN:
                numbers.append(number)
        return tuple(reversed(numbers))

    def is_in_a_loop(self, top: FrameType) -> bool:
        """Whether a frame that `stack` has seen is the user's, and within a loop of its own."""
        is_own = id(top.f_code) not in self._of_library
        return is_own and self._bytecode(top.f_code).is_in_a_loop(top.f_lasti)

    def take_new(self) -> list[Frame]:
        """The frames that were numbered since the last call, in order."""
        return [self._unsent.pop(0) for _ in range(len(self._unsent))]

    def _forget_codes(self) -> None:
        # These are keyed by a code object's id, which stays its own while `_codes` holds it.
        # Hashing the object would read all of it each time.
        self._of_library: dict[int, int] = {}
        self._of_user: dict[tuple[int, int], int] = {}
        self._callees: dict[tuple[int, int], int] = {}
        self._bytecodes: dict[int, Bytecode] = {}
        self._codes: list[CodeType] = []

    def _learn(self, frame: FrameType) -> int:
        code = frame.f_code
        self._codes.append(code)
        file, module = code.co_filename, str(frame.f_globals.get("__name__", ""))
        name = _enclosing_name(frame)
        function = name.rpartition(".")[2]
        library = self._library_of(file, module)
        if file.startswith(OUR_FOLDERS) or (library == "torch" and function in _PLUMBING):
            number = self._of_library[id(code)] = _HIDDEN
        elif library:
            found = Frame(function, file, code.co_firstlineno, library, f"{module}.{name}")
            number = self._of_library[id(code)] = self._number(found)
        else:
            path = file if file.startswith("<") else os.path.abspath(file)  # noqa: PTH100
            found = Frame(function, path, frame.f_lineno or code.co_firstlineno, "", name)
            number = self._of_user[id(code), frame.f_lasti] = self._number(found)
        return number

    def _library_of(self, file: str, module: str) -> str:
        package = module.partition(".")[0]
        if module in ("__main__", "__mp_main__") or package == (self._main_package or None):
            return ""
        if INSTALLED.search(file):
            return package or PYTHON
        if file.startswith((_STANDARD_LIBRARY, "<frozen")):
            return PYTHON
        is_generated = file.startswith("<") and not file.startswith("<ipython")
        return (package or PYTHON) if is_generated else ""

    def _callee(self, frame: FrameType) -> list[int]:
        key = (id(frame.f_code), frame.f_lasti)
        if key not in self._callees:
            name = self._bytecode(frame.f_code).callee(frame.f_lasti)
            found = Frame(name.rpartition(".")[2], "", 0, NATIVE, name)
            self._callees[key] = self._number(found) if name else _HIDDEN
        return [] if self._callees[key] == _HIDDEN else [self._callees[key]]

    def _bytecode(self, code: CodeType) -> Bytecode:
        if id(code) not in self._bytecodes:
            self._bytecodes[id(code)] = Bytecode(code)
        return self._bytecodes[id(code)]

    def _number(self, frame: Frame) -> int:
        frame = frame._replace(
            function=_text(frame.function), file=_text(frame.file), name=_text(frame.name)
        )
        if frame not in self._numbers and len(self._numbers) < _MAX_FRAMES:
            self._numbers[frame] = len(self._numbers)
            self._unsent.append(frame)
        return self._numbers.get(frame, _HIDDEN)


def _enclosing_name(frame: FrameType) -> str:
    """A name like `Model.forward`. A comprehension or lambda counts as its outer function."""
    code = frame.f_code
    if not hasattr(code, "co_qualname"):  # Python 3.10 has only the caller to go by.
        caller = frame.f_back
        if code.co_name in _ANONYMOUS and caller and caller.f_code.co_filename == code.co_filename:
            return _enclosing_name(caller)
        return code.co_name
    if resumed := _RESUMED.fullmatch(code.co_name):
        return resumed[1]
    parts = code.co_qualname.split(".")
    while parts and parts[-1] in (*_ANONYMOUS, "<locals>"):
        parts.pop()
    return ".".join(parts).rpartition("<locals>.")[2] or "<module>"


def _text(text: str) -> str:
    return text[-_MAX_TEXT:].encode(errors="replace").decode()
