"""What all the wrappers share: the job, and keeping out of torch.compile's way."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import torch

from trimtab._job import JOINED_VARIABLE, Job, current_job, init

log = logging.getLogger("trimtab")

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(*, nor_its_callees: bool) -> Callable[[_Function], _Function]:
    """Tell torch.compile not to make a graph of this function when it meets it running.

    A wrapper may still be inlined into a caller's graph, so each begins by asking
    `is_compiling()` and then does nothing but call what it wraps. That adds no graph break.
    """

    def mark(function: _Function) -> _Function:
        # Private to PyTorch. Without it, results are the same and compiled code records less.
        with suppress(AttributeError):
            frames = torch._C._dynamo.eval_frame
            action = frames._FrameAction
            callees = action.SKIP if nor_its_callees else action.DEFAULT
            strategy = frames._FrameExecStrategy(action.SKIP, callees)
            frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


wrapper = never_compiled(nor_its_callees=False)
uncompiled = never_compiled(nor_its_callees=True)


def bookkeeping(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Our own work. It leans on PyTorch's internals, and if they change, training must go on."""
    has_failed = False

    @functools.wraps(function)
    @uncompiled
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        nonlocal has_failed
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not has_failed:
                log.warning("trimtab: a span was not recorded, and more may not be: %r", error)
            has_failed = True
            return None

    return guarded


def training_job(unless_it_marks: str = "") -> Job | None:
    """The job, joined at first need: torchrun and loader workers import torch and never train."""
    job = current_job()
    if job is None:
        if torch.utils.data.get_worker_info() is not None or _is_a_ranks_helper():
            return None
        job = init()
    return job if job._active and unless_it_marks not in job._own_kinds else None


def _is_a_ranks_helper() -> bool:
    """A process that a rank started, say to evaluate, and that is no other rank itself."""
    parents_rank = os.environ.get(JOINED_VARIABLE)
    if parents_rank is None:
        return False
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank()) == parents_rank
    return os.environ.get("RANK", parents_rank) == parents_rank


def as_builtin(replacement: Any, operator: str) -> None:
    """TorchScript knows some functions by their identity, and must know ours as the same."""
    with suppress(AttributeError):
        torch.jit._builtins._register_builtin(replacement, operator)
