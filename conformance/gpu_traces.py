"""Real profiler traces: `trimtab diagnose --file` gives their known times and verdicts.

`expected.json` has each trace's milliseconds a step, computed from its raw events, and a verdict
that is model-labelled. It also lists traces that must not be judged as one job.
"""

import json
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.support.stack import TRIMTAB

_TOLERANCE = 0.03
# The known figures are rounded to a hundredth of a millisecond.
_ROUNDING_MS = 0.005
_NO_FINDING = {"none", "too_little_to_judge"}


def cases(folder: Path) -> Iterator[Case]:
    folder /= "gpu-traces"
    if (folder / "expected.json").exists():
        expected = json.loads((folder / "expected.json").read_bytes())
        for name, known in expected["traces"].items():
            yield Case(name, partial(_check, folder / known["file"], known))
        for pair in expected.get("unrelated", ()):
            files = [folder / file for file in pair["files"]]
            yield Case(" with ".join(file.name for file in files), partial(_check_refused, files))


def _diagnose(*files: Path) -> subprocess.CompletedProcess[str]:
    command = [str(TRIMTAB), "diagnose", "--json", "--file", *map(str, files)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _check(file: Path, known: dict[str, Any]) -> None:
    if (done := _diagnose(file)).returncode:
        raise AssertionError(done.stderr.strip())
    answer = json.loads(done.stdout)
    if faults := [
        *_of_verdict(answer, known),
        *_of_ranks(answer, known),
        *_of_times(answer, known),
    ]:
        raise AssertionError("; ".join(faults))


def _of_verdict(answer: dict[str, Any], known: dict[str, Any]) -> Iterator[str]:
    causes = [finding["cause"] for finding in answer["findings"]]
    if not ({*causes[:1]} or _NO_FINDING) & {known["verdict"], *known["also_acceptable"]}:
        yield f"expected {known['verdict']}, found {causes}"
    if forbidden := {*causes} & {*known["forbidden"]}:
        yield f"found {forbidden}, which the trace cannot show"


def _of_ranks(answer: dict[str, Any], known: dict[str, Any]) -> Iterator[str]:
    ranks, size = [split["rank"] for split in answer["splits"]], known["world_size"]
    if (ranks, answer["world_size"]) != (known["ranks_present"] or [0], size):
        yield f"found ranks {ranks} of {answer['world_size']}"
    if size and len(ranks) < size and f"{len(ranks)} of {size:,} ranks" not in str(answer["notes"]):
        yield "the missing ranks are not mentioned"


def _of_times(answer: dict[str, Any], known: dict[str, Any]) -> Iterator[str]:
    found = {"step_ms": answer["step_seconds"]}
    for gpu in answer["gpu_time"]:
        found |= {
            "gpu_compute_ms": gpu["compute"],
            "exposed_communication_ms": gpu["exposed_communication"],
            "gpu_idle_ms": gpu["idle"],
            "idle_before_launch_ms": gpu["idle_before_launch"],
            "idle_in_loader_ms": gpu["idle_reasons"]["data_loader"],
        }
    for name, wanted in known.items():
        if name.endswith("_ms") and name != "host_steps_ms":
            ours = found[name] * 1000 if name in found else None
            if ours is None or wanted is None:
                is_right = ours == wanted
            else:
                is_right = abs(ours - wanted) <= _TOLERANCE * wanted + _ROUNDING_MS
            if not is_right:
                yield f"expected {name} {wanted}, found {ours}"


def _check_refused(files: list[Path]) -> None:
    done = _diagnose(*files)
    if done.returncode != 2 or "different jobs" not in done.stderr:
        raise AssertionError(f"expected a refusal: {done.stderr.strip() or done.stdout[:300]}")
