"""TraceML, the closest rival. Unedited, it watches Hugging Face's Trainer and Lightning."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.support.stack import free_port

JOBS = ("trainer", "lightning")
# By its own guide, logging, saves, validation and unobserved work are all "residual".
_CATEGORIES = {
    "data_loader": "INPUT_BOUND",
    "evaluation": "RESIDUAL_HEAVY",
    "checkpoint": "RESIDUAL_HEAVY",
    "user_code": "RESIDUAL_HEAVY",
    "garbage_collection": "RESIDUAL_HEAVY",
}
_NO_FAULT = ("COMPUTE_BOUND", "NO_CLEAR_PERFORMANCE_BOTTLENECK")


def command(python: str, script: str, out: Path, arguments: Sequence[str]) -> list[str]:
    return [
        str(Path(python).with_name("traceml")),
        *("run", script, "--mode", "summary", "--logs-dir", str(out / "traceml")),
        *("--aggregator-host", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"),
        *("--aggregator-port", str(free_port()), "--master-port", str(free_port())),
        *("--args", *arguments),
    ]


def read_summary(out: Path) -> dict[str, Any]:
    paths = list(out.glob("traceml/*/final_summary.json"))
    return json.loads(paths[0].read_text()) if paths else {}


def score(expected: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    said = summary.get("primary_diagnosis", {}).get("kind", "no summary")
    if expected["kind"] == "healthy":
        return {"right": said in _NO_FAULT, "named": False, "said": said}
    function = expected["function"]
    return {
        "right": said == _CATEGORIES.get(expected["cause"]),
        "named": bool(function) and function in json.dumps(summary),
        "said": said,
    }
