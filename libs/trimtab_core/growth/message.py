"""Puts a rise, and what is known of it, into the fields of a MemoryGrowth message."""

import os
from collections.abc import Sequence
from typing import Any

from trimtab_core.growth.curve import Part
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.limits import Limit, LimitKind
from trimtab_core.growth.patience import Circumstances, Doubt
from trimtab_core.growth.rise import Rise
from trimtab_core.growth.uses import uses_of
from trimtab_core.masking import Masker, secrets_in

Growth = dict[str, Any]


def describe(
    rise: Rise, parts: Sequence[Part], holder: Holder | None, limit: Limit, given: Circumstances
) -> Growth:
    growth: Growth = {
        "on_gpu": limit.kind == LimitKind.GPU,
        "ranks": sorted({part.rank for part in parts}),
        "in_workers": bool(parts) and all(part.is_workers for part in parts),
        "bytes_per_hour": rise.bytes_per_second * 3600,
        "seconds": rise.seconds,
        "from_bytes": rise.from_bytes,
        "to_bytes": rise.to_bytes,
        "in_first_epoch": given.doubt == Doubt.FIRST_EPOCH,
    }
    if given.has_steps:
        growth["bytes_per_step"] = rise.bytes_per_unit
        growth |= {"first_step": max(0, round(rise.first)), "last_step": max(0, round(rise.last))}
    if limit.bytes:
        growth |= {"limit": limit.kind.value, "limit_bytes": limit.bytes}
        growth["seconds_to_limit"] = given.seconds_left
    if holder:
        function, file, line = uses_of(holder).addition
        growth["holder"] = {
            **{name: getattr(holder, name) for name in ("kind", "items", "keeps_graphs")},
            # An attribute can be named after data, with `setattr`.
            "name": Masker(secrets_in(environment=os.environ)).text(holder.name),
            "function": function,
            "file": file and os.path.normpath(file).encode(errors="replace").decode(),
            "line": line,
            "is_looked_up": uses_of(holder).is_looked_up,
        }
    return growth
