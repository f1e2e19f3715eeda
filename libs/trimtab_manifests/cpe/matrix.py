"""A benchmark's combinations, the order in which they run, and the spec of each."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab_core.errors import InvalidInputError
from trimtab_manifests.cpe.names import pairs_id
from trimtab_manifests.cpe.paths import NIL, Path
from trimtab_manifests.gotemplate import Budget, Template, TemplateError
from trimtab_manifests.reading.documents import read_documents

MAX_JOBS = 10_000
PROFILE = "profile"
DEFAULT_PROFILE = "default"
SPEC_FIELD = "spec.benchmarkSpec"

Values = Mapping[str, str]


@dataclass(frozen=True)
class Item:
    name: str
    values: Sequence[str]
    # True for a configuration, and False for an iteration.
    competes: bool
    # Empty in the template dialect.
    paths: Sequence[Path] = ()


@dataclass(frozen=True)
class NodeSelection:
    path: Path
    labels: Mapping[str, str]
    # The label selector as it was written.
    selector: Mapping[str, Any]


class Job(NamedTuple):
    values: Values
    build: str
    run: int

    @property
    def key(self) -> tuple[object, ...]:
        return (frozenset(self.values.items()), self.build, self.run)


@dataclass(frozen=True)
class Matrix:
    # A template, or in the location dialect the plain spec.
    source: Template | Mapping[str, Any]
    items: Sequence[Item]
    repetitions: int
    nodes: NodeSelection | None = None

    @property
    def size(self) -> int:
        return math.prod(len(item.values) for item in self.items)

    def combinations(self) -> list[dict[str, str]]:
        """The first item changes fastest."""
        names = [item.name for item in self.items]
        product = itertools.product(*(item.values for item in reversed(self.items)))
        return [dict(zip(names, reversed(values), strict=True)) for values in product]

    def rounds(self, builds: Sequence[str]) -> Iterator[list[Job]]:
        """The jobs of each repetition, in CPE's order."""
        combinations = self.combinations()
        for run in range(self.repetitions):
            yield [Job(values, build, run) for build in builds for values in combinations]

    def interleaved(self, builds: Sequence[str]) -> Iterator[Job]:
        """Every other round runs backwards, so a steady drift adds the same to every mean."""
        for run, jobs in enumerate(self.rounds(builds)):
            yield from reversed(jobs) if run % 2 else jobs

    def split(self, values: Values) -> tuple[dict[str, str], dict[str, str]]:
        """A combination's scenario, and its configuration."""
        competing = {item.name for item in self.items if item.competes}
        return (
            {name: value for name, value in values.items() if name not in competing},
            {name: value for name, value in values.items() if name in competing},
        )

    def profile(self, values: Values) -> str | None:
        """The profile that the nodes must be given for this combination."""
        name = values.get(PROFILE) if self.nodes else None
        return None if name in (DEFAULT_PROFILE, NIL) else name

    def spec(
        self, values: Values, budget: Budget | None = None, asked: set[str] | None = None
    ) -> dict[str, Any]:
        """The job's spec, with unquoted values as they were written.

        `asked` gets each name that the template looks up.
        """
        if isinstance(self.source, Template):
            spec = _rendered(self.source, values, budget, set() if asked is None else asked)
        else:
            spec = deepcopy(dict(self.source))
            for item in self.items:
                if (value := values.get(item.name, NIL)) != NIL:
                    for path, part in zip(item.paths, value.split(";"), strict=False):
                        path.write(spec, part)
        if self.nodes:
            profile = {PROFILE: name} if (name := self.profile(values)) else {}
            for key, value in {**self.nodes.labels, **profile}.items():
                self.nodes.path.child(key).write(spec, value)
        return spec


def read_spec(text: str, subject: str = SPEC_FIELD) -> dict[str, Any]:
    try:
        first, *others = read_documents(text.encode())
    except InvalidInputError as error:
        problem = str(error).replace("the file holds no manifest", "it is empty")
        raise InvalidInputError(f"{subject}: {problem.replace('the file', 'it')}") from None
    if others or not isinstance(first, dict):
        raise InvalidInputError(f"{subject}: must be one YAML mapping, the spec of each job")
    return first


class _Items(dict[str, Any]):
    """A template's data, which notes the names that are looked up."""

    asked: set[str]

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


def _rendered(
    template: Template, values: Values, budget: Budget | None, asked: set[str]
) -> dict[str, Any]:
    subject = f"{SPEC_FIELD}, with {pairs_id(values)[:200]}" if values else SPEC_FIELD
    data = _Items({name: text.split(";") if ";" in text else text for name, text in values.items()})
    data.asked = asked
    try:
        text = template.render(data, budget)
    except TemplateError as error:
        raise InvalidInputError(f"{subject}: {error}") from None
    return read_spec(text, subject)
