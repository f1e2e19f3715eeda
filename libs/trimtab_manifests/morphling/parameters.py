"""Morphling's `tunableParameters` and `samplingResult`."""

from collections.abc import Mapping, Sequence

from trimtab_manifests.reading import pods
from trimtab_manifests.reading.fields import Field
from trimtab_protos.trimtab.optimizer.v1 import Parameter
from trimtab_search.space import decimal, dimension_of, extremes

RESOURCE, ENV, ARGS = CATEGORIES = ("resource", "env", "args")
_TYPES = ("int", "double", "discrete", "categorical")


def variable_name(parameter: str) -> str:
    return parameter.upper().replace(".", "_")


def read_space(field: Field) -> list[Parameter]:
    found: list[Parameter] = []
    for group in field.required().items():
        category = group.only("category", "parameters")["category"].choice(CATEGORIES)
        for each in group["parameters"].required().items():
            each.only("name", "parameterType", "feasibleSpace")
            parameter = Parameter(_read_name(each["name"], category, found), category=category)
            space = each["feasibleSpace"].required()
            space.only("min", "max", "step", "list", "distribution")
            kind = each["parameterType"].choice(_TYPES)
            if kind in ("int", "double"):
                _read_range(space, parameter, whole=kind == "int")
            else:
                parameter.choices = space["list"].required().texts()
            values = extremes(dimension_of(parameter, space.path))
            if category == RESOURCE:
                listed = [(item.text(), item.path) for item in space["list"].items()]
                ranged = [(value, space.path) for value in values]
                for text, path in listed if parameter.choices else ranged:
                    pods.resource_amount(parameter.name, text, path)
            found.append(parameter)
    return found


def read_point(field: Field) -> list[Parameter]:
    found: list[Parameter] = []
    for each in field.items():
        category = each.only("name", "value", "category")["category"].choice(CATEGORIES)
        name = _read_name(each["name"], category, found)
        if not each["value"]:
            each["value"].refuse("is required")
        if category == RESOURCE:
            pods.resource_amount(name, each["value"].text(), each["value"].path)
        found.append(Parameter(name, [each["value"].text()], category=category))
    return found


def point_as_plain(
    parameters: Sequence[Parameter], values: Mapping[str, str] | None = None
) -> list[dict[str, str]]:
    """A configuration's values, sorted by name as Morphling has them, or else a Trial's own."""
    if values is None:
        return [{"name": p.name, "value": p.choices[0], "category": p.category} for p in parameters]
    return [
        {"name": p.name, "value": values[p.name]} | ({"category": p.category} if p.category else {})
        for p in sorted(parameters, key=lambda parameter: parameter.name)
    ]


def _read_name(field: Field, category: str, earlier: Sequence[Parameter]) -> str:
    name = field.required().text().strip()
    if category == RESOURCE:
        pods.check_resource_name(name, field.path)
    for other in earlier:
        is_same_variable = variable_name(other.name) == variable_name(name)
        if other.name == name or (is_same_variable and other.category == category == ENV):
            field.refuse(f"{name[:60]} is given twice; keep one")
    return name


def _read_range(space: Field, parameter: Parameter, *, whole: bool) -> None:
    """`distribution` is our addition, in Katib's words. With it, the step may be left out."""
    distribution = space["distribution"]
    parameter.log = (
        bool(distribution) and distribution.choice(("uniform", "logUniform")) != "uniform"
    )
    if not (space["step"] or distribution) and space["min"] and space["max"]:
        space["step"].refuse("is required; for a continuous range, set distribution: uniform")
    for key in ("min", "max", "step") if space["step"] else ("min", "max"):
        field = space[key].required()
        number = decimal(field.text().strip(), field.path)
        if number < 0 or (key == "step" and not number):
            field.refuse(f"{number} must be {'above 0' if key == 'step' else '0 or more'}")
        if whole and number != number.to_integral_value():
            field.refuse(f"{number} is not a whole number; use parameterType: double")
    parameter.low, parameter.high = space["min"].text().strip(), space["max"].text().strip()
    parameter.step = space["step"].text().strip() or ("1" if whole else "")
