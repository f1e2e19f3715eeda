"""The algorithms' settings, under DLRover's own keys."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from trimtab_brain.compat.dlrover.decisions.model import GIB
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_quantity

INITIAL = "initial"
SAMPLE = "sample"
STABLE = "stable"

_PREFIX = "optimizer."
_MAX_COUNT = 10**6
_MAX_AMOUNT = 2**50


def _option(key: str, default: object, meaning: str, *, least: int = 0) -> Any:
    return field(default=default, metadata={"key": key, "meaning": meaning, "least": least})


@dataclass(frozen=True)
class Options:
    phase: str = _option("worker.optimize-phase", "", "initial, sample or stable; else by stage.")
    step_count: int = _option(
        "step.count.threshold", 5, "Samples over which speed is judged.", least=1
    )
    lookback_hours: float = _option(
        "query.backward.time-period.hour", 168, "How far back similar jobs are sought."
    )
    ps_memory_margin: float = _option(
        "ps.memory.margin.percent", 0.2, "Share added to a PS's memory."
    )
    ps_cpu_margin: float = _option("ps.cpu.margin", 4, "Cores added to a running PS's use.")
    ps_overload: float = _option("ps.cpu.overload", 0.8, "Utilisation at which a PS is full.")
    target_workers: int = _option(
        "ps.cpu.hot-target-worker-count",
        32,
        "Workers that the PS should be able to serve.",
        least=1,
    )
    ps_cold_count: int = _option("ps.cold.replica", 4, "PS count with no history.", least=1)
    ps_cold_cpu: float = _option("ps.cold.cpu", 12, "A PS's cores with no history.")
    ps_cold_memory: float = _option(
        "ps.cold.memory", 16 * GIB, "A PS's memory with no history.", least=1
    )
    ps_total_cpu_margin: float = _option(
        "ps.cpu.margin.percent", 0.5, "Share added to similar jobs' total PS CPU."
    )
    node_cpu_margin: float = _option(
        "job-node.cpu.margin", 4, "Cores added to similar jobs' busiest PS."
    )
    ps_max_count: int = _option("ps.count.maximum", 15, "The most PS at creation.", least=1)
    ps_init_target_workers: int = _option(
        "ps.init-adjust.target-worker-count",
        20,
        "Workers that a long job's PS are first sized for.",
        least=1,
    )
    ps_memory_imbalance: float = _option(
        "ps.memory.workload-balance-percent",
        0.2,
        "Imbalance past which an OOM gets more memory, not more PS.",
    )
    ps_hot_cpu: float = _option(
        "ps.cpu.hot-threshold", 0.8, "CPU utilisation at which a PS is hot."
    )
    ps_hot_memory: float = _option(
        "ps.memory.hot-threshold", 0.9, "Memory utilisation at which a PS is hot."
    )
    ps_hot_memory_step: float = _option(
        "ps.memory.hot-adjust", 8 * GIB, "Memory added to a hot PS."
    )
    ps_idle_cpu: float = _option(
        "ps.cpu.low-threshold", 0.4, "CPU utilisation under which a PS is shrunk."
    )
    ps_exhausted: float = _option(
        "ps.cpu.exhausted-threshold", 0.95, "PS utilisation at which workers are removed."
    )
    worker_min_cpu: float = _option(
        "worker.create.cpu.min", 0, "A new worker's least cores; 0 is 12 with no history, else 1."
    )
    worker_cold_memory: float = _option(
        "worker.cold.memory", 16 * GIB, "A worker's memory with no history.", least=1
    )
    worker_create_margin: float = _option(
        "job.node.memory.margin.percent", 0.5, "Share added to similar jobs' worker memory."
    )
    worker_oom_margin: float = _option(
        "worker.oom.memory.margin-percent", 0.2, "Share added to a similar job's killed worker."
    )
    worker_oom_step: float = _option(
        "worker.oom.memory.min-increase", 4e9, "The least that an OOM adds.", least=1
    )
    spike_neighbours: int = _option(
        "worker.cpu-util.comp-count", 2, "Samples on each side that tell a spike."
    )
    spike_drop: float = _option(
        "worker.cpu-util.less-percent", 0.15, "Share by which those must be lower."
    )
    slowdown: float = _option(
        "training-speed.less-percent", 0.1, "Loss of speed that stops growth."
    )
    worker_decrease: int = _option(
        "worker.replica.decrease-count", 4, "Workers removed when a PS is exhausted."
    )
    worker_step: int = _option("worker.max.count-per-step", 4, "The most workers added at once.")
    worker_init_step: int = _option(
        "worker.max.init-count-per-step",
        32,
        "The most workers of a long job's first plans.",
        least=1,
    )
    worker_max_count: int = _option("worker.max.replica-count", 60, "The most workers.", least=1)
    worker_cpu_margin: float = _option(
        "worker.cpu.margin-core", 1, "Cores added to a running worker's use."
    )
    worker_memory_margin: float = _option(
        "worker.memory.margin-percent", 0.2, "Share added to its memory, 8 GiB at most."
    )

    def overridden(self, values: Mapping[str, object]) -> "Options":
        """Keys may leave out `optimizer.`, and those in `unknown_keys` are passed over."""
        changes = {}
        for key, value in values.items():
            if option := OPTION_OF.get(key.removeprefix(_PREFIX)):
                changes[option.name] = _parse(option, key, str(value).strip())
        return replace(self, **changes)


OPTION_OF = {option.metadata["key"]: option for option in fields(Options)}


def unknown_keys(values: Mapping[str, object]) -> list[str]:
    return sorted(key for key in values if key.removeprefix(_PREFIX) not in OPTION_OF)


def _parse(option: Field[Any], key: str, text: str) -> Any:
    if option.type is str:
        if text not in ("", INITIAL, SAMPLE, STABLE):
            raise InvalidInputError(f"{key}: {text[:80]!r} must be initial, sample or stable")
        return text
    try:
        number = float(parse_quantity(text, key))
    except InvalidInputError:
        number = math.nan
    whole = option.type is int
    least, most = option.metadata["least"], _MAX_COUNT if whole else _MAX_AMOUNT
    if not least <= number <= most or (whole and not number.is_integer()):
        kind = "a whole number" if whole else "a number"
        raise InvalidInputError(f"{key}: {text[:80]!r} must be {kind} from {least} to {most}")
    return int(number) if whole else number
