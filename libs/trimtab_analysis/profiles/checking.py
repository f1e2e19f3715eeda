"""Checks a Profile message, so that whatever passes can be judged in bounded time and memory."""

import math
from collections.abc import Sequence

from trimtab_core.errors import InvalidInputError
from trimtab_protos.native import collector as native

_MAX_BYTES = 2**21
_MAX_SLICES = 128
_MAX_NAMES = 4096
_MAX_DEPTH = 256
_MAX_ROWS = 20_000
_MAX_FRAMES_IN_STACKS = 5_000_000
_MAX_VALUE = 2**53
_SAMPLE_COLUMNS = ("sample_phase", "sample_stack", "sample_state", "sample_count", "sample_seconds")


def check_profile(profile: native.Profile, field: str = "profile") -> None:
    def need(condition: object, name: str, rule: str) -> None:
        if not condition:
            raise InvalidInputError(f"{field}.{name}: {rule}")

    def need_indexes(values: Sequence[int], count: int, name: str) -> None:
        need(not values or 0 <= min(values) <= max(values) < count, name, f"must be below {count}")

    need(profile.ByteSize() <= _MAX_BYTES, "slices", f"send at most {_MAX_BYTES} bytes")
    need(len(profile.slices) <= _MAX_SLICES, "slices", f"send at most {_MAX_SLICES}")
    for name in ("phases", "signals", "modes"):
        need(len(getattr(profile, name)) <= _MAX_NAMES, name, f"send at most {_MAX_NAMES}")
    need(
        len(profile.stack_parent) == len(profile.stack_frame),
        "stack_frame",
        "must be as long as stack_parent",
    )
    need_indexes(profile.stack_frame, len(profile.frames), "stack_frame")
    depths = [0]
    for parent in profile.stack_parent:
        need(0 <= parent < len(depths), "stack_parent", "a parent must come before its children")
        depths.append(depths[parent] + 1)
    is_small = max(depths) <= _MAX_DEPTH and sum(depths) <= _MAX_FRAMES_IN_STACKS
    need(is_small, "stack_parent", f"a stack has at most {_MAX_DEPTH} frames")
    need_indexes([mode.stack for mode in profile.modes], len(depths), "modes.stack")
    rows = sum(len(each.sample_phase) for each in profile.slices)
    need(rows <= _MAX_ROWS, "slices", f"send at most {_MAX_ROWS} rows of samples")
    for each in profile.slices:
        is_even = (
            len({len(getattr(each, column)) for column in _SAMPLE_COLUMNS}) == 1
            and len(each.phase) == len(each.phase_seconds)
            and len(each.signal) == len(each.signal_value)
        )
        need(is_even, "slices", "its columns must be of equal length")
        # A whole column is copied far faster than its values are read one by one.
        need_indexes(each.phase[:] + each.sample_phase[:], len(profile.phases), "slices.phase")
        need_indexes(each.signal, len(profile.signals), "slices.signal")
        need_indexes(each.sample_stack[:], len(depths), "slices.sample_stack")
        sizes = [each.steps, *each.phase_seconds[:], *each.sample_seconds[:], *each.sample_count[:]]
        need(
            0 <= min(sizes) <= max(sizes) <= _MAX_VALUE and math.isfinite(sum(sizes)),
            "slices",
            f"steps, counts and seconds must be from 0 to {_MAX_VALUE}",
        )
