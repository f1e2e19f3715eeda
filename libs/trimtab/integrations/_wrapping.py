"""Ways to put a job's blocks around a framework's code."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

Block = AbstractContextManager[Any]


class OpenBlock:
    """Holds a block that one hook enters and another leaves. Either may come twice, or never."""

    __slots__ = ("_block",)

    def __init__(self) -> None:
        self._block: Block | None = None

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


def replace(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a function with `make(function)`, unless this version of the framework lacks it."""
    original = getattr(owner, name, None)
    if callable(original):
        setattr(owner, name, wraps(original)(make(original)))


def enclose(owner: Any, names: tuple[str, ...], block: Callable[[], Block]) -> None:
    """Run each of these functions or methods inside a new `block()`."""

    def make(original: Any) -> Callable[..., Any]:
        def enclosed(*args: Any, **kwargs: Any) -> Any:
            with block():
                return original(*args, **kwargs)

        return enclosed

    for name in names:
        replace(owner, name, make)
