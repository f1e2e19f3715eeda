"""What really happened in a run, from the script's own record and the kernel's counters."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness.cases import Case

Step = dict[str, Any]

_WARM_UP_STEPS = 5
_FEWEST_ALIKE = 5
_REAL_SLOWDOWN = 0.1


def read_steps(out: Path, rank: int) -> list[Step]:
    path = out / f"steps-{rank}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def stolen_and_all_ticks() -> tuple[int, int]:
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def fault_size(case: Case, out: Path) -> float | None:
    """The time that the fault added while it lasted, over the time without it."""
    steps = read_steps(out, case.rank or 0)
    before = [step["seconds"] for step in steps[1:] if not step["is_faulty"]]
    during = [step for step in steps if step["is_faulty"]]
    if len(during) < 2:
        return None
    if added := during[-1]["fault_seconds"] - during[0]["fault_seconds"]:
        return float(added / (during[-1]["start"] - during[0]["start"] - added))
    if before:
        after = statistics.fmean(step["seconds"] for step in during)
        return float(after / statistics.fmean(before) - 1)
    return None


def host(case: Case, out: Path, stolen: float) -> dict[str, Any]:
    ranks = [read_steps(out, rank)[_WARM_UP_STEPS:] for rank in range(case.world)]
    signs = {
        "drift": max(map(_drift, ranks)),
        "queued": max(map(_queued_share, ranks)),
        "stolen": stolen,
    }
    return {**signs, "slowed": max(signs.values()) >= _REAL_SLOWDOWN}


def _drift(steps: list[Step]) -> float:
    """How much slower steps of like size were in the run's worst fifth than in its best."""
    alike = defaultdict(list)
    for step in steps:
        alike[step["work"]].append(step["seconds"])
    usual = {
        work: statistics.median(seconds)
        for work, seconds in alike.items()
        if len(seconds) >= _FEWEST_ALIKE
    }
    paces = [step["seconds"] / usual[step["work"]] for step in steps if step["work"] in usual]
    if (span := len(paces) // 5) < _FEWEST_ALIKE:
        return 0.0
    fifths = [statistics.median(paces[n * span : (n + 1) * span]) for n in range(5)]
    return float(max(fifths) / min(fifths) - 1)


def _queued_share(steps: list[Step]) -> float:
    if len(steps) < 2:
        return 0.0
    first, last = steps[0], steps[-1]
    queued = last["queued_seconds"] - first["queued_seconds"]
    return float(queued / (last["start"] - first["start"]))
