"""The sentences of a verdict that the launcher, `diagnose`, the console and reports share."""

import dataclasses

from trimtab_core.units import format_seconds
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding

_PARTS = {"start_up": "start-up", "steps": "useful steps", "data": "waits for data"}
_LEAST_SHARE_SHOWN = 0.01


def gain(finding: Finding) -> str:
    if finding.cause == "hang" or finding.slowdown < 1.05:
        return ""
    return f"Without this, it would run {finding.slowdown:.2f} times as fast."


def whole_run(diagnosis: Diagnosis) -> list[str]:
    """Where all the time went, if that is known."""
    if diagnosis.time is None or diagnosis.goodput is None:
        return []
    parts = {f.name: getattr(diagnosis.time, f.name) for f in dataclasses.fields(diagnosis.time)}
    total = sum(parts.values())
    listed = ", ".join(
        f"{_PARTS.get(name, name)} {format_seconds(seconds)}"
        for name, seconds in sorted(parts.items(), key=lambda part: -part[1])
        if seconds >= _LEAST_SHARE_SHOWN * total
    )
    return [f"Goodput {diagnosis.goodput:.0%} of {format_seconds(total)}: {listed}."]
