"""`location` paths, which say where in a job's spec a value goes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import NUMBER
from trimtab_core.units import parse_quantity
from trimtab_manifests.reading.documents import Unquoted
from trimtab_manifests.reading.fields import Field

NIL = "nil"
_MAX_STEPS = 40
_STEP = re.compile(
    r"""
      \.\((?P<protected>[^()]+)\)
    | \.(?P<key>[^.;()\[\]]+)
    | \[(?P<index>[0-9]{1,9})\]
    | \[(?P<name>[^=\[\]]+)=(?P<value>[^\[\]]*)\]
    """,
    re.VERBOSE,
)
# Go's spellings of a truth value.
_TRUTH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class Match(NamedTuple):
    """The first element of a list whose `name` is `value`."""

    name: str
    value: str


Step = str | int | Match


@dataclass(frozen=True)
class Path:
    steps: Sequence[Step]
    # Where the path was written, for errors.
    field: str

    def child(self, key: str) -> "Path":
        return Path([*self.steps, key], self.field)

    def read(self, spec: Any) -> str | None:
        """The single value that is there, as text."""
        for step in self.steps:
            slot = _slot(spec, step)
            if slot is None:
                return None
            spec = spec[slot]
        return None if spec is None or isinstance(spec, dict | list) else _text(spec)

    def write(self, spec: dict[str, Any], text: str) -> None:
        holder: Any = spec
        for number, step in enumerate(self.steps, 1):
            is_last = number == len(self.steps)
            slot = self._made(holder, step, is_last=is_last)
            if is_last:
                holder[slot] = self._typed_like(holder[slot], text)
            elif holder[slot] is None:
                holder[slot] = {} if isinstance(self.steps[number], str) else []
            holder = holder[slot]

    def _made(self, holder: Any, step: Step, *, is_last: bool) -> str | int:
        if isinstance(step, str):
            if not isinstance(holder, dict):
                self._refuse(f"the spec has no mapping where the key {step[:60]} is wanted")
            holder.setdefault(step, None)
            return step
        if not isinstance(holder, list):
            self._refuse("the spec has no list where the path has [...]")
        if (slot := _slot(holder, step)) is not None:
            return slot
        if isinstance(step, int) and not is_last and (holder or step):
            self._refuse(f"index {step} is past the end of a list of {len(holder)}")
        holder.append({step.name: step.value} if isinstance(step, Match) else None)
        return len(holder) - 1

    def _typed_like(self, old: Any, text: str) -> object:
        old = typed(old)
        if isinstance(old, bool):
            if text.lower() not in _TRUTH:
                self._refuse(f"{text[:60]!r} replaces a truth value, so it must be true or false")
            return _TRUTH[text.lower()]
        if not isinstance(old, int | float):
            return text
        if isinstance(old, int) and re.fullmatch(r"[+-]?[0-9]{1,18}", text):
            return int(text)
        if re.fullmatch(NUMBER, text) and math.isfinite(float(text)):
            return float(text)
        # `cpu: 1` looks like a number, and 500m may stand in its place.
        try:
            parse_quantity(text, self.field)
        except InvalidInputError:
            cure = "give a number, or quote the one in the spec"
            self._refuse(f"{text[:60]!r} replaces the number {old}; {cure}")
        return text

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidInputError(f"{self.field}: {problem}")


def parse_paths(location: Field) -> list[Path]:
    """One path, or several with `;` between them."""
    text, position = location.text().strip(), 0
    paths: list[list[Step]] = [[]]
    while position < len(text) or not paths[-1]:
        if paths[-1] and text[position] == ";":
            paths.append([])
            position += 1
            continue
        found = _STEP.match(text, position)
        if found is None or (not paths[-1] and text[position] != "."):
            location.refuse(
                f"character {position + 1} of {text[:200]!r}: a path starts with a dot, and "
                "goes on with .key, .(key.with.dots), [0] or [name=value]"
            )
        if len(paths[-1]) == _MAX_STEPS or len(paths) > _MAX_STEPS:
            location.refuse(f"give at most {_MAX_STEPS} paths of at most {_MAX_STEPS} steps")
        if found["name"]:
            paths[-1].append(Match(found["name"], found["value"]))
        else:
            paths[-1].append(found["protected"] or found["key"] or int(found["index"]))
        position = found.end()
    return [Path(steps, location.path) for steps in paths]


def typed(value: Any) -> Any:
    """A spec as JSON data."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    # Go's YAML has no numbers in base 60, so 1:30 is text.
    return str(value) if ":" in value else value.typed


def _slot(holder: Any, step: Step) -> str | int | None:
    if isinstance(step, str):
        return step if isinstance(holder, dict) and step in holder else None
    if not isinstance(holder, list):
        return None
    if isinstance(step, int):
        return step if step < len(holder) else None
    for index, element in enumerate(holder):
        if isinstance(element, dict) and _text(element.get(step.name)) == step.value:
            return index
    return None


def _text(value: Any) -> str:
    value = typed(value)
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
