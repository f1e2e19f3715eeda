"""Sampled stacks in speedscope's file format, a profile for each rank."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from trimtab_core import phases
from trimtab_core.stack_tree import unfold_stacks
from trimtab_protos.native import collector as native

_BESIDE_THE_RANK = {phases.WORKER: "loader workers, while awaited", phases.THREAD: "other threads"}


def for_speedscope(job: str, profiles: Iterable[native.Profile]) -> dict[str, Any]:
    numbers: dict[tuple[str, str, int], int] = {}
    written = []
    for profile in sorted(profiles, key=lambda each: (-each.attempt, each.rank)):
        frames = [
            numbers.setdefault((f.name, f.file, f.line), len(numbers)) for f in profile.frames
        ]
        stacks = unfold_stacks(profile.stack_parent, profile.stack_frame, frames)
        seconds: dict[str, dict[int, float]] = {"": defaultdict(float)}
        for each in profile.slices:
            rows = zip(each.sample_phase, each.sample_stack, each.sample_seconds, strict=True)
            for phase, stack, weight in rows:
                whose = _BESIDE_THE_RANK.get(profile.phases[phase], "")
                seconds.setdefault(whose, defaultdict(float))[stack] += weight
        attempt = f"attempt {profile.attempt}" if profile.attempt > 1 else ""
        written += [
            {
                "type": "sampled",
                "name": ", ".join(filter(None, (f"rank {profile.rank}", attempt, whose))),
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(weights.values()),
                "samples": [stacks[stack] for stack in weights],
                "weights": list(weights.values()),
            }
            for whose, weights in seconds.items()
            if weights
        ]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": job,
        "exporter": "trimtab",
        "shared": {"frames": [{"name": n, "file": f, "line": line} for n, f, line in numbers]},
        "profiles": written,
    }
