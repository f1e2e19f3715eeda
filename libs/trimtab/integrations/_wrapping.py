"""Ways to put a job's blocks around a framework's code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

Block = AbstractContextManager[Any]


class OpenBlock:
    """Holds a block that one hook enters and another leaves. Either may come twice, or never."""

    def __init__(self) -> None:
        self._block: Any = None

    def __bool__(self) -> bool:
        return self._block is not None

    def enter(self, block: Block) -> None:
        if self._block is None:
            self._block = block
            block.__enter__()

    def leave(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    def discard(self) -> None:
        """Leaves a job's block so that it counts as no step and makes no span."""
        if self._block is not None:
            self._block.discard()
        self.leave()


def replace(name: str, wrap: Callable[[Any], Any], *owners: Any) -> Any:
    """Replaces the first owner's function with `wrap(function)`, in each owner that holds it.

    Pickle, and a framework's own comparisons of functions, need every name to give one object.
    Returns the function, or None if this version of the framework lacks it.
    """
    original = getattr(owners[0], name, None)
    if original is not None:
        wrapped = wrap(original)
        for owner in owners:
            if owner is owners[0] or getattr(owner, name, None) is original:
                setattr(owner, name, wrapped)
    return original


def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Turns each call of a function or method into `handler(original, *args, **kwargs)`."""

    def wrap(original: Any) -> Any:
        @wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        return intercepted

    replace(name, wrap, owner)


def enclose(owner: Any, names: tuple[str, ...], block: Callable[[], Block]) -> None:
    """Runs each of these functions or methods inside a new `block()`."""

    def enclosed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with block():
            return original(*args, **kwargs)

    for name in names:
        intercept(owner, name, enclosed)
