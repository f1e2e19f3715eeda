"""Where in a folder a job's traces or dumps may lie."""

from collections.abc import Iterator
from pathlib import Path

# Files may be gathered by host and by rank, and a marker file is at ROOT/RUN/RANK/TIME.
_DEEPEST = 3


def layers(folder: Path) -> Iterator[list[Path]]:
    """What the folder holds at each depth, from the top down."""
    for depth in range(1, _DEEPEST + 1):
        yield sorted(folder.glob("/".join("*" * depth)))
