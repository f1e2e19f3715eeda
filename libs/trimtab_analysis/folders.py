"""Where in a folder a job's traces or dumps may lie."""

from collections.abc import Callable
from pathlib import Path

# Files may be gathered by host and by rank, and a marker file is at ROOT/RUN/RANK/TIME.
_DEEPEST = 3


def nearest(folder: Path, pick: Callable[[list[Path]], list[Path]]) -> list[Path]:
    """What `pick` takes from the files at each depth, without looking beneath any that it took.

    Hidden files are passed over, such as the `._NAME` that macOS adds to an archive for each file.
    """
    found, folders = [], [folder]
    for _ in range(_DEEPEST):
        layer = sorted(path for each in folders for path in each.glob("[!.]*"))
        found += pick([path for path in layer if path.is_file()])
        holding = {file.parent for file in found}
        folders = [path for path in layer if path.parent not in holding and path.is_dir()]
    return found
