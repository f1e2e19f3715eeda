"""A value in a manifest together with its path, so that every refusal names the field."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest
from trimtab_core.terms import NUMBER
from trimtab_manifests.reading.documents import Unquoted

# Kubernetes wants text under these keys, however the value was written.
_TEXT_KEYS = frozenset(
    {"name", "namespace", "value", "image", "command", "args", "workingDir"}
    | {"labels", "annotations", "nodeSelector", "requests", "limits"}
)
_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True)
class Field:
    """One value of a manifest. It is falsy only if the field is absent or null."""

    value: Any
    path: str = ""

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        return Field(self._mapping().get(key), f"{self.path}.{key[:100]}".removeprefix("."))

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidInputError(f"{self.path}: {problem}" if self.path else problem)

    def required(self) -> "Field":
        if self.value in (None, "", [], {}):
            self.refuse("is required" if self.value is None else "must not be empty")
        return self

    def only(self, *keys: str) -> "Field":
        """Refuse any other key, which is a typo that would silently change the result."""
        for key in self._mapping():
            if key not in keys:
                close = closest(key, keys, cutoff=0.6)
                cure = f"did you mean {close}?" if close else f"use {', '.join(keys)}"
                self[key].refuse(f"unknown field; {cure}")
        return self

    def entries(self) -> Iterator[tuple[str, "Field"]]:
        return ((key, self[key]) for key in self._mapping())

    def items(self) -> list["Field"]:
        if self and not isinstance(self.value, list):
            self.refuse(f"must be a list, not {self._shape()}")
        return [Field(item, f"{self.path}[{index}]") for index, item in enumerate(self.value or ())]

    def text(self) -> str:
        if isinstance(self.value, dict | list):
            self.refuse(f"must be a single value, not {self._shape()}")
        text = str(self.value).lower() if isinstance(self.value, bool) else str(self.value)
        if "\0" in text:
            self.refuse("must not hold a NUL character")
        return text if self else ""

    def texts(self) -> list[str]:
        for item in (items := self.items()):
            if not item:
                item.refuse('is empty; remove it, or write "" or "null" if that is meant')
        return [item.text() for item in items]

    def integer(self, minimum: int = 0) -> int | None:
        if not self:
            return None
        match = re.fullmatch(r"([+-]?[0-9]{1,10})(\.0*)?", self.text().strip())
        if match is None or not minimum <= int(match[1]) < 2**31:
            self.refuse(
                f"{self.text()[:60]!r} must be a whole number from {minimum} to {2**31 - 1}"
            )
        return int(match[1])

    def number(self) -> float | None:
        if self and not re.fullmatch(NUMBER, self.text().strip()):
            self.refuse(f"{self.text()[:60]!r} must be a number")
        return float(self.text()) if self else None

    def truth(self) -> bool:
        if self and self.text().lower() not in _TRUTH:
            self.refuse(f"{self.text()[:60]!r} must be true or false")
        return _TRUTH.get(self.text().lower(), False)

    def choice(self, options: Sequence[str]) -> str:
        """The option, whatever case it was written in."""
        text = self.required().text()
        chosen = {option.lower(): option for option in options}.get(text.strip().lower())
        if chosen is None:
            self.refuse(f"{text[:60]!r} is not one of {', '.join(options)}")
        return chosen

    def plain(self, *, as_text: bool = False) -> Any:
        """As JSON for Kubernetes, with each unquoted value in the type that its place calls for."""
        if isinstance(self.value, dict):
            return {
                key: field.plain(as_text=as_text or key in _TEXT_KEYS)
                for key, field in self.entries()
                if field
            }
        if isinstance(self.value, list):
            return [item.plain(as_text=as_text) for item in self.items()]
        if self and as_text:
            return self.text()
        return self.value.typed if isinstance(self.value, Unquoted) else self.value

    def _mapping(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            self.refuse(f"must be a mapping of fields, not {self._shape()}")
        return self.value or {}

    def _shape(self) -> str:
        if isinstance(self.value, dict | list):
            return "a list" if isinstance(self.value, list) else "a mapping"
        return repr(str(self.value)[:60])


def read_labels(metadata: Field) -> dict[str, dict[str, str]]:
    """The labels and annotations in `metadata`, leaving out whichever part is absent."""
    return {
        part: {key: value.text() for key, value in metadata[part].entries()}
        for part in ("labels", "annotations")
        if metadata[part]
    }
