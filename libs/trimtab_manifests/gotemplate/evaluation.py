"""Renders a template's tree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from trimtab_manifests.gotemplate import syntax
from trimtab_manifests.gotemplate import values as go
from trimtab_manifests.gotemplate.functions import FUNCTIONS, NO_VALUE
from trimtab_manifests.gotemplate.parser import Parser
from trimtab_manifests.gotemplate.printing import show
from trimtab_manifests.gotemplate.tokens import TemplateError
from trimtab_manifests.gotemplate.values import Value

_STEPS_PER_RENDERING = 100_000
_CHARACTERS_PER_STEP = 16
_MAX_DEPTH = 100


@dataclass
class Budget:
    """The steps that several renderings may take between them."""

    steps: int = _STEPS_PER_RENDERING


class Template:
    """Raises `TemplateError`, which gives the line and the column."""

    def __init__(self, source: str) -> None:
        parser = Parser(source)
        self.source = source
        self.nodes = parser.parse()
        self.definitions = parser.definitions

    def render(self, data: Mapping[str, Value], budget: Budget | None = None) -> str:
        rendering = _Rendering(self, budget or Budget())
        rendering.run(self.nodes, data, [{"$": data}])
        return go.to_bytes("".join(rendering.output)).decode(errors="replace")


# The variables of each enclosing action, innermost last.
_Scopes = list[dict[str, Value]]


class _Rendering:
    def __init__(self, template: Template, budget: Budget) -> None:
        self._template = template
        self._budget = budget
        self._floor = max(0, budget.steps - _STEPS_PER_RENDERING)
        self._length = self._depth = 0
        self.output: list[str] = []

    def run(self, nodes: Sequence[syntax.Node], dot: Value, scopes: _Scopes) -> str | None:
        """Returns "break" or "continue" if one cut the nodes short."""
        self._depth += 1
        jump = None
        for node in nodes:
            if self._depth > _MAX_DEPTH:
                self._refuse(node.at, f"the template is nested more than {_MAX_DEPTH} deep")
            self._spend(node.at, 1)
            if jump := self._run_one(node, dot, scopes):
                break
        self._depth -= 1
        return jump

    def _run_one(self, node: syntax.Node, dot: Value, scopes: _Scopes) -> str | None:
        match node:
            case syntax.Text():
                self._write(node.at, node.text)
            case syntax.Pipeline():
                value = self._pipeline(node, dot, scopes)
                if not node.variables:
                    self._write(node.at, NO_VALUE if value is None else show(value))
            case syntax.Jump():
                return node.keyword
            case syntax.Include():
                if node.name not in self._template.definitions:
                    self._refuse(node.at, f"no template {node.name[:60]!r} is defined")
                value = self._pipeline(node.pipeline, dot, scopes) if node.pipeline else None
                self.run(self._template.definitions[node.name], value, [{"$": value}])
            case syntax.Branch():
                scopes = [*scopes, {}]
                value = self._pipeline(node.pipeline, dot, scopes)
                if node.keyword == "range" and self._loop(node, value, scopes):
                    return None
                if node.keyword == "range" or not value:
                    return self.run(node.otherwise, dot, scopes)
                return self.run(node.body, value if node.keyword == "with" else dot, scopes)
        return None

    def _loop(self, node: syntax.Branch, value: Value, scopes: _Scopes) -> bool:
        """False if there was nothing to range over."""
        names, has_run = node.pipeline.variables, False
        entries: Iterable[tuple[Value, Value]] = ()
        if isinstance(value, Mapping):
            entries = [(key, value[key]) for key in sorted(value)]
        elif isinstance(value, Sequence) and not isinstance(value, str):
            entries = enumerate(value)
        elif type(value) is int and len(names) < 2:
            entries = enumerate(range(value))
        elif value is not None:
            cure = "; a value is a list only if it holds a ;" if isinstance(value, str) else ""
            self._refuse(node.at, f"cannot range over {go.type_name(value)}{cure}")
        for entry in entries:
            has_run = True
            self._spend(node.at, 1)
            for name, part in zip(reversed(names), reversed(entry), strict=False):
                self._scope_of(name, node.at, scopes)[name] = part
            if self.run(node.body, entry[1], [*scopes, {}]) == "break":
                break
        return has_run

    def _pipeline(self, pipeline: syntax.Pipeline, dot: Value, scopes: _Scopes) -> Value:
        value = self._value(pipeline.first, dot, scopes)
        for stage in pipeline.stages:
            value = self._call(stage, dot, scopes, syntax.Constant(stage.at, value))
        for name in pipeline.variables:
            scope = scopes[-1] if pipeline.declares else self._scope_of(name, pipeline.at, scopes)
            scope[name] = value
        return value

    def _value(self, operand: syntax.Operand, dot: Value, scopes: _Scopes) -> Value:
        self._spend(operand.at, 1)
        if isinstance(operand, syntax.Constant):
            return operand.value
        if isinstance(operand, syntax.Call):
            return self._call(operand, dot, scopes)
        value = dot
        if isinstance(operand.start, syntax.Pipeline):
            value = self._pipeline(operand.start, dot, scopes)
        elif operand.start != ".":
            value = self._scope_of(operand.start, operand.at, scopes)[operand.start]
        for field in operand.fields:
            if value is None:
                break
            if not isinstance(value, Mapping):
                cure = f"inside range and with, an item is $.{field[:60]}"
                self._refuse(operand.at, f"{go.type_name(value)} has no field {field[:60]}; {cure}")
            value = value.get(field)
        return value

    def _call(self, call: syntax.Call, dot: Value, scopes: _Scopes, *last: syntax.Operand) -> Value:
        name, function, operands = call.function, FUNCTIONS[call.function], [*call.arguments, *last]
        if not function.fewest <= len(operands) <= (function.most or len(operands)):
            self._refuse(call.at, f"{name} cannot take {len(operands)} arguments")
        values = []
        for operand in operands:
            values.append(self._value(operand, dot, scopes))
            self._spend(call.at, go.size_of(values[-1]) // _CHARACTERS_PER_STEP)
            if name == ("or" if values[-1] else "and"):
                break
        try:
            result = function.call(*values)
            go.check_length(size := go.size_of(result))
        except ValueError as error:
            self._refuse(call.at, f"{name}: {error}")
        self._spend(call.at, size // _CHARACTERS_PER_STEP)
        return result

    def _scope_of(self, name: str, at: int, scopes: _Scopes) -> dict[str, Value]:
        for scope in reversed(scopes):
            if name in scope:
                return scope
        self._refuse(at, f"{name[:60]} is not defined here")
        return None

    def _write(self, at: int, text: str) -> None:
        self._length += len(text)
        if self._length > go.MAX_TEXT:
            self._refuse(at, f"the template expands to more than {go.MAX_TEXT:,} characters")
        self._spend(at, len(text) // _CHARACTERS_PER_STEP)
        self.output.append(text)

    def _spend(self, at: int, steps: int) -> None:
        self._budget.steps -= steps
        if self._budget.steps < self._floor:
            self._refuse(at, "the template takes too many steps to expand; loop over less")

    def _refuse(self, at: int, problem: str) -> NoReturn:
        raise TemplateError(self._template.source, at, problem)
