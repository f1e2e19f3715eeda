"""The algorithms' settings, under DLRover's own keys. docs/brain.md says what each means."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

from trimtab_brain.compat.dlrover.decisions.model import GIB
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_quantity

_PREFIX = "optimizer."
_MAX_COUNT = 10**6
_MAX_AMOUNT = 2**50


class Phase(StrEnum):
    BY_STAGE = ""
    INITIAL = "initial"
    SAMPLE = "sample"
    STABLE = "stable"


def _option(key: str, default: object, *, least: int = 0) -> Any:
    return field(default=default, metadata={"key": key, "least": least})


@dataclass(frozen=True)
class Options:
    phase: Phase = _option("worker.optimize-phase", Phase.BY_STAGE)  # noqa: RUF009
    step_count: int = _option("step.count.threshold", 5, least=1)
    lookback_hours: float = _option("query.backward.time-period.hour", 168)
    ps_memory_margin: float = _option("ps.memory.margin.percent", 0.2)
    ps_cpu_margin: float = _option("ps.cpu.margin", 4)
    ps_overload: float = _option("ps.cpu.overload", 0.8)
    target_workers: int = _option("ps.cpu.hot-target-worker-count", 32, least=1)
    ps_cold_count: int = _option("ps.cold.replica", 4, least=1)
    ps_cold_cpu: float = _option("ps.cold.cpu", 12)
    ps_cold_memory: float = _option("ps.cold.memory", 16 * GIB, least=1)
    ps_total_cpu_margin: float = _option("ps.cpu.margin.percent", 0.5)
    node_cpu_margin: float = _option("job-node.cpu.margin", 4)
    ps_max_count: int = _option("ps.count.maximum", 15, least=1)
    ps_init_target_workers: int = _option("ps.init-adjust.target-worker-count", 20, least=1)
    ps_memory_imbalance: float = _option("ps.memory.workload-balance-percent", 0.2)
    ps_hot_cpu: float = _option("ps.cpu.hot-threshold", 0.8)
    ps_hot_memory: float = _option("ps.memory.hot-threshold", 0.9)
    ps_hot_memory_step: float = _option("ps.memory.hot-adjust", 8 * GIB)
    ps_idle_cpu: float = _option("ps.cpu.low-threshold", 0.4)
    ps_exhausted: float = _option("ps.cpu.exhausted-threshold", 0.95)
    worker_min_cpu: float = _option("worker.create.cpu.min", 0)
    worker_cold_memory: float = _option("worker.cold.memory", 16 * GIB, least=1)
    worker_create_margin: float = _option("job.node.memory.margin.percent", 0.5)
    worker_oom_margin: float = _option("worker.oom.memory.margin-percent", 0.2)
    worker_oom_step: float = _option("worker.oom.memory.min-increase", 4e9, least=1)
    spike_neighbours: int = _option("worker.cpu-util.comp-count", 2)
    spike_drop: float = _option("worker.cpu-util.less-percent", 0.15)
    slowdown: float = _option("training-speed.less-percent", 0.1)
    worker_decrease: int = _option("worker.replica.decrease-count", 4)
    worker_step: int = _option("worker.max.count-per-step", 4)
    worker_init_step: int = _option("worker.max.init-count-per-step", 32, least=1)
    worker_max_count: int = _option("worker.max.replica-count", 60, least=1)
    worker_cpu_margin: float = _option("worker.cpu.margin-core", 1)
    worker_memory_margin: float = _option("worker.memory.margin-percent", 0.2)

    def overridden(self, values: Mapping[str, object]) -> "Options":
        """A copy with these values. Keys may leave out `optimizer.`; unknown ones are ignored."""
        changes = {}
        for key, value in values.items():
            if option := OPTION_OF.get(key.removeprefix(_PREFIX)):
                changes[option.name] = _parse(option, key, str(value).strip())
        return replace(self, **changes)


OPTION_OF = {option.metadata["key"]: option for option in fields(Options)}


def unknown_keys(values: Mapping[str, object]) -> list[str]:
    return sorted(key for key in values if key.removeprefix(_PREFIX) not in OPTION_OF)


def _parse(option: Field[Any], key: str, text: str) -> Any:
    if option.type is Phase:
        if text not in tuple(Phase):
            raise InvalidInputError(f"{key}: {text[:80]!r} must be initial, sample or stable")
        return Phase(text)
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
