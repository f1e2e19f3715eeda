"""`brain/vectors.json`: inputs to DLRover's algorithms, with the plans that its own Brain gave."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from trimtab_brain.compat.dlrover.decisions import ps, workers
from trimtab_brain.compat.dlrover.decisions.model import ROLES, Allotment, Job, Node, Sample
from trimtab_brain.compat.dlrover.decisions.options import Options, unknown_keys

_TOLERANCE = 1e-6


def cases(folder: Path) -> Iterator[Case]:
    file = folder / "brain" / "vectors.json"
    if file.exists():
        for vector in json.loads(file.read_bytes()):
            yield Case(vector["id"], partial(_check, vector))


def _check(vector: Mapping[str, Any]) -> None:
    config = vector.get("config") or {}
    if unknown := unknown_keys(config):
        raise AssertionError(f"unknown settings: {unknown}")
    name = vector["algorithm"]
    proposal = getattr(workers if name.startswith("worker") else ps, name)(
        _job(vector.get("job") or {}),
        [_job(past) for past in vector.get("history") or ()],
        Options().overridden(config),
    )
    expected = vector["expect"]
    if proposal is None or expected is None:
        agree = proposal is None and expected is None
    else:
        agree = all(_match(getattr(proposal, k), expected.get(k, {})) for k in ("groups", "pods"))
    if not agree:
        raise AssertionError(f"expected {expected}, got {proposal}")


def _match(got: Mapping[str, Allotment], expected: Mapping[str, Mapping[str, float]]) -> bool:
    return got.keys() == expected.keys() and all(
        math.isclose(getattr(got[name], figure), figures.get(figure, 0), rel_tol=_TOLERANCE)
        for name, figures in expected.items()
        for figure in ("count", "cpu", "memory")
    )


def _job(given: Mapping[str, Any]) -> Job:
    samples = [_sample(s) for s in given.get("samples", ()) for _ in range(s.get("repeat", 1))]
    nodes = [
        Node(
            name=node["name"],
            role=node["type"],
            cpu=node.get("cpu", 0),
            memory=node.get("memory", 0),
            running=node.get("status") == "Running",
            oom=node.get("oom", False),
        )
        for node in given.get("nodes", ())
    ]
    return Job(**{**given, "samples": samples, "nodes": nodes})


def _sample(given: Mapping[str, Any]) -> Sample:
    def usage(kind: str) -> dict[str, dict[int, float]]:
        return {
            role: {int(pod): used for pod, used in given.get(f"{role}_{kind}", {}).items()}
            for role in ROLES
        }

    return Sample(usage("cpu"), usage("memory"), given.get("speed", 0), given.get("global_step", 0))
