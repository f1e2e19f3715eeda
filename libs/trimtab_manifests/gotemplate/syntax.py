"""A template as a tree. Each node's `at` is its offset in the source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trimtab_manifests.gotemplate.values import Value


@dataclass(frozen=True)
class Constant:
    at: int
    value: Value


@dataclass(frozen=True)
class Lookup:
    """`.a.b`, `$x.a` or `(pipeline).a`, where the fields may be none."""

    at: int
    start: "str | Pipeline"
    fields: Sequence[str]


@dataclass(frozen=True)
class Call:
    at: int
    function: str
    arguments: Sequence["Operand"] = ()


Operand: TypeAlias = Constant | Lookup | Call


@dataclass(frozen=True)
class Pipeline:
    """As a node of its own, it prints its value unless it sets variables."""

    at: int
    first: Operand
    stages: Sequence[Call]
    variables: Sequence[str]
    # `:=` rather than `=`.
    declares: bool


@dataclass(frozen=True)
class Text:
    at: int
    text: str


@dataclass(frozen=True)
class Branch:
    at: int
    # "if", "with" or "range".
    keyword: str
    pipeline: Pipeline
    body: Sequence["Node"]
    otherwise: Sequence["Node"]


@dataclass(frozen=True)
class Jump:
    at: int
    # "break" or "continue".
    keyword: str


@dataclass(frozen=True)
class Include:
    at: int
    name: str
    pipeline: Pipeline | None


Node: TypeAlias = Text | Pipeline | Branch | Jump | Include
