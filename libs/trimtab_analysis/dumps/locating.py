"""Tells dumps from other files, without loading the code that reads and judges them."""

import re
from collections.abc import Sequence
from pathlib import Path

from trimtab_analysis.folders import nearest
from trimtab_analysis.opening import content
from trimtab_core.errors import InvalidInputError

_HEAD_BYTES = 4096
_SIGNS = re.compile(
    rb'pg_config|pg_status|profiling_name|comm_lib_version|"entries"\W+collective_seq_id'
)
# A profiler's trace lists its process groups too.
_SIGNS_OF_A_TRACE = re.compile(rb'"(traceEvents|schemaVersion|distributedInfo)"')
NUMBER = re.compile(r"\d+")


def find_dumps(paths: Sequence[Path]) -> list[Path]:
    """The Flight Recorder dumps that are named, or are in the folders. Empty if there are none."""
    found = _among([path for path in paths if path.is_file()], is_named=True)
    for folder in filter(Path.is_dir, paths):
        found += nearest(folder, _among)
    return list({file.resolve(): file for file in found}.values())


def find_profiler_trace(paths: Sequence[Path]) -> Path | None:
    """Any one that is named, or is in the folders."""
    found = (nearest(path, _traces) if path.is_dir() else _traces([path]) for path in paths)
    return next((file for files in found for file in files), None)


def is_pickle(start: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", start) is not None


def _traces(files: Sequence[Path]) -> list[Path]:
    named = (file for file in files if ".json" in file.name and file.is_file())
    return [file for file in named if _SIGNS_OF_A_TRACE.search(_head(file))]


def _among(files: Sequence[Path], *, is_named: bool = False) -> list[Path]:
    """Takes in what is named like a dump, so that a damaged one is not taken for a missing one."""
    kinds = {NUMBER.sub("0", file.name) for file in files if _is_a_dump(file, is_named=is_named)}
    return [file for file in files if NUMBER.sub("0", file.name) in kinds]


def _is_a_dump(file: Path, *, is_named: bool) -> bool:
    head = _head(file)
    if is_pickle(head):
        return is_named or bool(_SIGNS.search(head))
    is_object = head.lstrip().startswith(b"{")
    return is_object and bool(_SIGNS.search(head)) and not _SIGNS_OF_A_TRACE.search(head)


def _head(file: Path) -> bytes:
    try:
        return content(file, _HEAD_BYTES)
    except InvalidInputError:
        return b""
