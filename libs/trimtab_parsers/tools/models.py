"""Logs of training and inference: CODAIT's NLP suite, fmtrain, fmwork, Megatron and MLPerf."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime

from trimtab_parsers.result import Labelled, NoResultError, Result, Value
from trimtab_parsers.text import lines, numbers, pair

_CODAIT_BLOCKS = (
    "NoWatson_NLP_Benchmark",
    "SerialNoWatson_NLP_Benchmark",
    "CodaitNlp_SerialPostProcessing_Microbenchmark",
)
_FMTRAIN_PHASES = {
    "Started to load checkpoint": "checkpointStart",
    "Ended to load checkpoint": "checkpointEnd",
    "Started to prepare data": "dataPrepareStart",
    "Datasets constructed": "dataPrepareEnd",
    "Beginning training": "trainStart",
}
# Only forks print the first. NVIDIA's Megatron-LM prints the second with `--log-throughput`.
_MEGATRON_KEYS = (
    "tokens-per-second-per-gpu",
    "throughput per GPU (TFLOP/s/GPU)",
    "TFLOPs",
    "elapsed time per iteration (ms)",
    "elapsed time per iteration (s)",
)
_MEGATRON_LABELS = {
    "iteration": re.compile(r"iteration (\d++) ?/"),
    "rank": re.compile(r"Rank (\d++)\]"),
}
# The offline scenario's rate, then the server's and the single stream's.
_MLPERF_KEYS = (
    "Samples per second",
    "Completed samples per second",
    "Scheduled samples per second",
    "QPS w/o loadgen overhead",
)
_MLPERF_STATISTIC = re.compile(r"(?i)latency|percentile|per second|QPS|token|sample|quer(y|ies)")


def codait(text: str) -> Result:
    blocks: list[list[float]] = []
    width = 0
    for line in lines(text):
        cells = line.split(",")
        if "===" in line and line.strip("= "):
            if blocks or _CODAIT_BLOCKS[0] in line:
                blocks.append([])
                width = 0
        elif blocks and len(cells) > 1 and width in (0, len(cells)) and numbers(cells[:1]):
            width = len(cells)
            blocks[-1].append(float(cells[0]))
    values = dict(zip(_CODAIT_BLOCKS, filter(None, blocks), strict=False))
    key = _CODAIT_BLOCKS[-1]
    if key not in values:
        raise NoResultError(
            f"the log has {len(values)} of the 3 CSV blocks that start at `=== {_CODAIT_BLOCKS[0]}`"
        )
    return Result(key, sum(values[key]) / len(values[key]), values)


def fmtrain(text: str) -> Result:
    series: dict[str, list[Labelled]] = {}
    totals: dict[str, Value] = {}
    labels: dict[str, str] = {}
    training = False
    rest = lines(text)
    for line in rest:
        when = " ".join(line.split()[:2])
        if phase := next((name for mark, name in _FMTRAIN_PHASES.items() if mark in line), None):
            labels = {**labels, phase: when}
            training = training or phase == "trainStart"
        elif "Job Complete!" in line:
            training = False
            totals |= _leading_pairs(rest)
        elif "Writing" in line and series:
            training = False
            with contextlib.suppress(ValueError):
                ended = datetime.strptime(when, "%Y-%m-%d %H:%M:%S").replace(tzinfo=UTC)
                totals["trainEnd"] = ended.timestamp()
        elif found := pair(line, "="):
            if found[0] == "step":
                labels = {**labels, "step": f"{found[1]:f}"}
            # A checkpoint on the way is no end: the steps that follow it count.
            elif training or found[0] in series:
                series.setdefault(found[0], []).append(Labelled(labels, found[1]))
    if "trainloss" not in series:
        raise NoResultError("the log has no `trainloss = ...` line after `Beginning training`")
    return Result("trainloss", series["trainloss"][-1].value, {**totals, **series})


def _leading_pairs(rest: Iterator[str]) -> dict[str, float]:
    """The `name = number` lines that come next. It uses up the line that ends them."""
    values: dict[str, float] = {}
    for line in rest:
        if " = " in line and (found := pair(line, "=")):
            values[found[0]] = found[1]
        elif line or values:
            break
    return values


def fmwork(text: str) -> Result:
    values: dict[str, float] = {}
    columns: list[str] = []
    for line in lines(text):
        name, *cells = line.split() or [""]
        if (found := pair(line, ":")) and found[0].endswith("Tokens per iteration"):
            values["Tokens per iteration"] = found[1]
        elif values and "s/iter" in (name, *cells):
            columns = [name, *cells]
        elif re.fullmatch(r"(?i)min|max|avg|mean|med|median|std|p[\d.]+", name):
            row = zip(columns, numbers(cells), strict=False)
            values |= {f"{name.lower()} {column}": value for column, value in row}
    for statistic in ("p95", "p90", "p99", "avg"):
        if (key := f"{statistic} s/iter") in values:
            return Result(key, values[key], values)
    raise NoResultError("the log has no P95, P90, P99 or AVG s/iter after `Tokens per iteration`")


def megatron(text: str) -> Result:
    values: dict[str, list[Labelled]] = {}
    for line in lines(text):
        if _MEGATRON_KEYS[0] not in line and "elapsed time per iteration" not in line:
            continue
        labels = {
            name: match[1]
            for name, pattern in _MEGATRON_LABELS.items()
            if (match := pattern.search(line))
        }
        for cell in line.split("|"):
            if found := pair(cell, ":"):
                values.setdefault(found[0], []).append(Labelled(labels, found[1]))
    for key in _MEGATRON_KEYS:
        if points := values.get(key):
            notes = ["the log has no throughput, so the result is a time"] * ("time" in key)
            mean = sum(point.value for point in points) / len(points)
            return Result(key, mean, values, notes=notes)
    raise NoResultError("the log has no iteration line with `elapsed time per iteration`")


def mlperf(text: str) -> Result:
    values: dict[str, float] = {}
    in_report = False
    for line in lines(text):
        if line.endswith("MLPerf Results Summary"):
            values, in_report = {}, True
        elif line.endswith(("Additional Stats", "Test Parameters Used")):
            in_report = not line.endswith("Test Parameters Used")
        # Nothing marks the end of an excerpt, so only a name tells a statistic from what follows.
        elif in_report and (found := pair(line, ":")) and _MLPERF_STATISTIC.search(found[0]):
            values[found[0]] = found[1]
    for key in _MLPERF_KEYS:
        if key in values:
            return Result(key, values[key], values)
    raise NoResultError("the log has no `Samples per second` under `MLPerf Results Summary`")
