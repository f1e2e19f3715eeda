"""Describes how this Python is ending, as plain data for `trimtab.uplink.deaths` to read.

Every Python under `trimtab run` loads this file as it starts, so it imports little.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# A frame is its function, file, line and module. A stack has the innermost first.
Stack = list[tuple[str, str, int, str]]
Note = dict[str, Any]

_MAX_FRAMES = 60
_MAX_CHAIN = 4
# A message may hold a worker's whole traceback, whose end matters as much as its start.
_MESSAGE_HALF = 6000


def stack_from(frame: FrameType | None) -> Stack:
    frames = []
    while frame is not None:
        frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _stack(frames)


def chain_of(error: BaseException) -> list[Note]:
    """An exception, then the one behind it, and so on. `is_cause` tells a cause from a context."""
    chain: list[Note] = []
    link: BaseException | None = error
    is_cause = True
    while link is not None and len(chain) < _MAX_CHAIN:
        chain.append(_describe(link) | {"is_cause": is_cause})
        members = link.exceptions if "ExceptionGroup" in type(link).__name__ else ()  # type: ignore[attr-defined]
        cause = link.__cause__ or next(iter(members), None)
        context = None if link.__suppress_context__ else link.__context__
        # Code that exits in a handler does so because of what it is handling.
        is_cause &= cause is not None or isinstance(link, SystemExit) or _is_exit(link)
        link = cause or context
    return chain


def uncaught() -> BaseException | None:
    """The exception that is ending the program. Python notes it before it calls any hook."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def has_ended_a_thread(error: BaseException) -> bool:
    catcher = error.__traceback__ and error.__traceback__.tb_frame
    return bool(catcher and _module_of(catcher) == "threading")


def gpu_memory() -> tuple[int, int] | None:
    """PyTorch's peak on the current GPU, and that GPU's size. It starts no CUDA context."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    device = cuda.current_device()
    return cuda.max_memory_reserved(device), cuda.get_device_properties(device).total_memory


def main_package() -> str:
    """`python -m package` runs the user's own code, wherever that is installed."""
    return (getattr(sys.modules.get("__main__"), "__package__", None) or "").partition(".")[0]


class Watched:
    """Stands in for a built-in function, and like one is pickled by name and never bound."""

    def __init__(self, module: Any, name: str, before: Callable[..., object]) -> None:
        self._function, self._before = getattr(module, name), before
        functools.update_wrapper(self, self._function, updated=())
        self.__module__, self._name = module.__name__, name
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before(*args, *kwargs.values())
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def status_of(code: object) -> int:
    """The exit status that `sys.exit(code)` gives."""
    return 0 if code is None else code & 0xFF if isinstance(code, int) else 1


def _is_exit(error: BaseException) -> bool:
    """Click's and Typer's ways to leave."""
    return type(error).__name__ in ("Exit", "Abort")


def _describe(error: BaseException) -> Note:
    frames, traceback = [], error.__traceback__
    while traceback is not None:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    # The traceback of an exception that has been caught begins at the frame that caught it.
    stack = _stack(frames[::-1]) + (stack_from(frames[0][0].f_back) if frames else [])
    try:
        message = str(error)
    except Exception:
        message = ""
    if isinstance(error, SyntaxError) and error.filename:
        stack.insert(0, ("<module>", str(error.filename), int(error.lineno or 0), ""))
    if len(message) > 2 * _MESSAGE_HALF:
        # The words at the cut go too, since half of a secret cannot be recognised.
        head, tail = message[:_MESSAGE_HALF], message[-_MESSAGE_HALF:]
        message = f"{head.rpartition(' ')[0]} ... {tail.partition(' ')[2]}"
    return {"type": type(error).__name__, "message": message, "stack": stack}


def _stack(frames: list[tuple[FrameType, int]]) -> Stack:
    # Without repeats, a recursion leaves room for the calls that led to it.
    described = dict.fromkeys(
        (each.f_code.co_name, each.f_code.co_filename, line or 0, _module_of(each))
        for each, line in frames
    )
    stack = list(described)
    return stack if len(stack) <= 2 * _MAX_FRAMES else stack[:_MAX_FRAMES] + stack[-_MAX_FRAMES:]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
