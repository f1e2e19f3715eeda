"""Reads `benchmarkSpec` and `iterationSpec` into a matrix, in either dialect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab_manifests.cpe.matrix import MAX_JOBS, PROFILE, Item, Matrix, NodeSelection, read_spec
from trimtab_manifests.cpe.paths import NIL, parse_paths
from trimtab_manifests.gotemplate import Template, TemplateError
from trimtab_manifests.reading.fields import Field

_MAX_ITEMS = 50
_MAX_SPEC_CHARACTERS = 2**17
_MAX_VALUE_CHARACTERS = 1000
# Each job stores its values, so these bound the size of a benchmark's record.
_MAX_COMBINATION_CHARACTERS = 4000
_ITEM_NAME = re.compile(r"\w[\w./-]{0,99}")
_ACTION = re.compile(r"\{\{([^{}]*)\}\}")


def read_matrix(spec: Field) -> Matrix:
    iteration, source = spec["iterationSpec"], spec["benchmarkSpec"].required()
    if not isinstance(source.value, str):
        source.refuse("must be YAML in a string; write `benchmarkSpec: |` and indent it below")
    if len(text := source.text()) > _MAX_SPEC_CHARACTERS:
        source.refuse(f"must have at most {_MAX_SPEC_CHARACTERS:,} characters")
    scenarios = iteration["iterations"].items()
    fields = [*scenarios, *iteration["configurations"].items()]
    if len(fields) > _MAX_ITEMS:
        iteration.refuse(f"give at most {_MAX_ITEMS} iterations and configurations")
    items = [_read_item(field, index >= len(scenarios)) for index, field in enumerate(fields)]
    selection, nodes, profiles = iteration["nodeSelection"], None, []
    if selection:
        nodes = _read_nodes(selection)
        profiles = [Item(PROFILE, _values(selection["values"].required()), competes=True)]
    names = [item.name for item in (*items, *profiles)]
    for field, item in zip(fields, items, strict=True):
        if names.count(item.name) > 1:
            field["name"].refuse(f"{item.name} names two items; rename one")
    plain_or_template: Template | dict[str, Any]
    if any(field["location"].text() for field in fields) and not _uses_any(text, names):
        plain_or_template = plain = read_spec(text)
        items = _with_baselines(plain, items, fields)
        if nodes:
            profiles = [_with_value(profiles[0], nodes.path.child(PROFILE).read(plain) or NIL)]
    else:
        plain_or_template = _template(source)
        for field in fields:
            field["values"].required()
    repetitions = spec["repetition"].integer() or 1
    return _bounded(Matrix(plain_or_template, [*items, *profiles], repetitions, nodes), iteration)


def _read_item(field: Field, competes: bool) -> Item:
    if not _ITEM_NAME.fullmatch(name := field["name"].required().text()):
        field["name"].refuse(f"{name[:60]!r} must be up to 100 letters, digits and _ . / -")
    return Item(name, _values(field["values"]), competes)


def _values(field: Field) -> list[str]:
    for each in field.items():
        if len(each.text()) > _MAX_VALUE_CHARACTERS:
            each.refuse(f"must have at most {_MAX_VALUE_CHARACTERS:,} characters")
    return list(dict.fromkeys(field.texts()))


def _uses_any(text: str, names: Sequence[str]) -> bool:
    """CPE's base CRD wants a `location` even beside a template, which then ignores it."""
    mention = re.compile(rf"[.\"`]({'|'.join(map(re.escape, names))})\b")
    return any(mention.search(action) for action in _ACTION.findall(text))


def _template(source: Field) -> Template:
    try:
        return Template(source.text())
    except TemplateError as error:
        source.refuse(str(error))


def _with_baselines(
    plain: Mapping[str, Any], items: Sequence[Item], fields: Sequence[Field]
) -> list[Item]:
    items = [
        replace(item, paths=parse_paths(field["location"])) if field["location"].text() else item
        for item, field in zip(items, fields, strict=True)
    ]
    present = [[path.read(plain) for path in item.paths] for item in items]
    if not any(None in parts for parts in present):
        items = [
            _with_value(item, ";".join(map(str, parts))) if parts else item
            for item, parts in zip(items, present, strict=True)
        ]
    return [item if item.values else _with_value(item, NIL) for item in items]


def _with_value(item: Item, value: str) -> Item:
    return item if value in item.values else replace(item, values=[*item.values, value])


def _read_nodes(selection: Field) -> NodeSelection:
    path, *others = parse_paths(selection["location"].required())
    if others:
        selection["location"].refuse("must be one path")
    selector = selection["selector"]
    labels = {key: value.text() for key, value in selector["matchLabels"].entries()}
    for expression in selector["matchExpressions"].items():
        key, values = expression["key"].required().text(), expression["values"].texts()
        operator = expression["operator"].choice(("In", "NotIn", "Exists", "DoesNotExist"))
        if operator == "In" and len(values) == 1:
            labels[key] = values[0]
    return NodeSelection(path, labels, selector.plain(as_text=True) or {})


def _bounded(matrix: Matrix, iteration: Field) -> Matrix:
    if (jobs := matrix.size * matrix.repetitions) > MAX_JOBS:
        iteration.refuse(
            f"{matrix.size:,} combinations with spec.repetition {matrix.repetitions:,} make "
            f"{jobs:,} jobs, and a benchmark has at most {MAX_JOBS:,}; list fewer values, or "
            "search among them with `trimtab tune`"
        )
    longest = sum(len(item.name) + max(map(len, item.values)) for item in matrix.items)
    if longest > _MAX_COMBINATION_CHARACTERS:
        iteration.refuse(
            f"one job's names and values must have at most {_MAX_COMBINATION_CHARACTERS:,} "
            "characters; move what they share into spec.benchmarkSpec"
        )
    return matrix
