"""Unfolds the tree in which a Profile message keeps its stacks."""

from collections.abc import Sequence
from typing import TypeVar

_Frame = TypeVar("_Frame")


def unfold_stacks(
    parents: Sequence[int], leaves: Sequence[int], frames: Sequence[_Frame]
) -> list[tuple[_Frame, ...]]:
    """Every stack by its number, outermost call first. Stack 0 is empty.

    `parents` and `leaves` are the profile's `stack_parent` and `stack_frame`. `frames` has what
    should stand for each of its frames.
    """
    stacks: list[tuple[_Frame, ...]] = [()]
    for parent, leaf in zip(parents, leaves, strict=True):
        stacks.append((*stacks[parent], frames[leaf]))
    return stacks
