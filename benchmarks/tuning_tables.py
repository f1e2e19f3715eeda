"""Tables of measured configurations, on which a search is replayed by looking results up."""

import csv
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

Configuration = tuple[Any, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    values: list[Any]

    def distribution(self, *, by_position: bool) -> BaseDistribution:
        """Optuna's own samplers see an order only in a range, so they are given positions."""
        if self.kind == "categorical":
            return CategoricalDistribution(self.values)
        if by_position:
            return IntDistribution(0, len(self.values) - 1)
        if self.kind == "int":
            return IntDistribution(min(self.values), max(self.values))
        return CategoricalDistribution(self.values)

    def value(self, suggested: Any, *, by_position: bool) -> Any:
        return self.values[suggested] if by_position and self.kind != "categorical" else suggested

    def parse(self, cell: str) -> Any:
        for value in self.values:
            if cell == str(value) or (not isinstance(value, str) and float(cell) == value):
                return value
        raise ValueError(f"{self.name}: {cell!r} is not among the values in space.json")


@dataclass(frozen=True)
class Task:
    family: str
    name: str
    parameters: list[Parameter]
    direction: Literal["minimize", "maximize"]
    objectives: dict[Configuration, float]
    """Only the configurations that succeed."""
    excesses: dict[Configuration, dict[str, float]]
    """By how much each limit is exceeded, where its metric was measured."""

    @cached_property
    def best(self) -> float:
        return (max if self.direction == "maximize" else min)(self.objectives.values())

    @property
    def grid_size(self) -> int:
        return prod(len(parameter.values) for parameter in self.parameters)

    def grid(self) -> Iterator[Configuration]:
        return product(*(parameter.values for parameter in self.parameters))

    def regret(self, configuration: Configuration) -> float:
        if configuration not in self.objectives:
            return 1.0
        return min(abs(self.objectives[configuration] - self.best) / (abs(self.best) or 1), 1.0)

    def search_space(self, *, by_position: bool) -> dict[str, BaseDistribution]:
        return {p.name: p.distribution(by_position=by_position) for p in self.parameters}

    def configuration(self, params: Mapping[str, Any], *, by_position: bool) -> Configuration:
        return tuple(p.value(params[p.name], by_position=by_position) for p in self.parameters)


def load_families(folder: Path) -> dict[str, list[Task]]:
    """Reads each FAMILY/space.json with the FAMILY/TASK.csv files beside it."""
    families = {}
    for path in sorted(folder.glob("*/space.json")):
        space = json.loads(path.read_text(encoding="utf-8"))
        if tables := sorted(path.parent.glob("*.csv")):
            families[path.parent.name] = [_load_task(table, space) for table in tables]
    if not families:
        raise ValueError("found no tables; give a folder of FAMILY/space.json and FAMILY/TASK.csv")
    return families


def _load_task(table: Path, space: dict[str, Any]) -> Task:
    parameters = [Parameter(p["name"], p["type"], p["values"]) for p in space["parameters"]]
    limits = space.get("limits", {}).get(table.stem, {})
    objectives, excesses = {}, {}
    with table.open(newline="", encoding="utf-8") as lines:
        for row in csv.DictReader(lines):
            configuration = tuple(p.parse(row[p.name]) for p in parameters)
            if row[space["objective"]]:
                objectives[configuration] = float(row[space["objective"]])
            excesses[configuration] = {
                f"{metric} {side}": (float(row[metric]) - bound) * (1 if side == "max" else -1)
                for metric, bounds in limits.items()
                for side, bound in bounds.items()
                if row[metric]
            }
    if not objectives:
        raise ValueError(f"{table.name} has no row with an objective; remove the table")
    return Task(table.parent.name, table.stem, parameters, space["direction"], objectives, excesses)
