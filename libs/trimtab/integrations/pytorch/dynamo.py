"""Wraps PyTorch's functions in a way that torch.compile and TorchScript do not notice."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import torch

from trimtab.integrations import guarded
from trimtab.integrations._wrapping import replace

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Stands for the result of a call that raised.
FAILED = object()


def _first_of(*paths: str) -> Callable[[], bool]:
    for path in paths:
        with suppress(AttributeError):
            found: Callable[[], bool] = functools.reduce(getattr, path.split("."), torch)
            return found
    return lambda: False


# Both are true in code that dynamo is tracing. The first is cheaper, and the second is also true
# while the rest of the compiler or torch.export runs a model on fake tensors.
is_dynamo_tracing = _first_of("compiler.is_dynamo_compiling", "_utils.is_compiling")
is_compiling = _first_of("compiler.is_compiling", "_utils.is_compiling")


def _skip(function: Callable[..., Any], *, with_callees: bool) -> None:
    # These calls are private to PyTorch. Without them, compiled code records less.
    with suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            action = frames._FrameAction
            callees = action.SKIP if with_callees else action.DEFAULT
            strategy = frames._FrameExecStrategy(action.SKIP, callees)
            frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            frames.skip_code(function.__code__)


def transparent(function: _Function) -> _Function:
    """Keep a wrapper's own frame from being compiled, while what it calls still may be.

    Dynamo may still inline the wrapper into its caller's graph. So each wrapper first asks
    `is_compiling()`, and if so only calls what it wraps, which adds no graph break.
    """
    _skip(function, with_callees=False)
    return function


def uncompiled(function: _Function) -> _Function:
    """Keep a function, and all that it calls, from being compiled."""
    _skip(function, with_callees=True)
    return function


def bookkeeping(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Mark our own work, which is never compiled and never raises."""
    return uncompiled(guarded(uncompiled(function)))


@bookkeeping
def arguments(args: Args, kwargs: Kwargs) -> Args:
    """A `begin` for `around` that only hands the arguments on to `end`."""
    return args


def around(
    original: Callable[..., Any],
    begin: Callable[[Args, Kwargs], _T | None],
    end: Callable[[_T, Any], object],
) -> Callable[..., Any]:
    """Return `original` with two calls around it, which must both be `bookkeeping`.

    `begin` gets the arguments. Unless it returns None, `end` gets what it returned and the call's
    result or FAILED.
    """

    @functools.wraps(original)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        begun = begin(args, kwargs)
        if begun is None:
            return original(*args, **kwargs)
        result = FAILED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            end(begun, result)

    return wrapper


def hook(name: str, begin: Any, end: Any, *owners: Any) -> None:
    """Put two calls `around` the first owner's function, in each owner that holds it."""
    original = replace(name, functools.partial(around, begin=begin, end=end), *owners)
    # TorchScript knows some functions by their identity.
    with suppress(AttributeError):
        if original and (operator := torch.jit._builtins._find_builtin(original)):
            torch.jit._builtins._register_builtin(getattr(owners[0], name), operator)
