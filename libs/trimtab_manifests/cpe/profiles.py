"""Node tuning: the search-space files, and the Tuned profiles that are drawn from them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

from trimtab_core.errors import InvalidInputError
from trimtab_protos.trimtab.optimizer.v1 import Parameter
from trimtab_search.space import Space, decimal, dimension_of

AUTO_TUNED = "auto-tuned"
TUNED_NAMESPACE = "openshift-cluster-node-tuning-operator"
CONFIG_MAP = "ConfigMap"
SECTIONS = (
    *("audio", "cpu", "disk", "eeepc_she", "modules", "mounts", "net", "scheduler"),
    *("scsi_host", "selinux", "sysctl", "sysfs", "usb", "video", "vm"),
)
_TYPES = ("int", "float", "set")
_MAX_PARAMETERS = 100
_MAX_SET_VALUES = 19
_MAX_LINE_CHARACTERS = 1000
_HUNDREDTH = Decimal("0.01")
_KEY = re.compile(r"[^\s=\[\]#;][^\s=]{0,199}")


@dataclass(frozen=True)
class Knob:
    section: str
    key: str
    # "int", "float" or "set".
    type: str
    # Named SECTION/KEY, since two sections may have one key.
    parameter: Parameter


class SearchSpace:
    """The kernel settings to tune, read from files that are named `SECTION.TYPE`."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.knobs: dict[str, Knob] = {}
        for name in sorted(files):
            section, _, kind = name.partition(".")
            if section not in SECTIONS or kind not in _TYPES:
                raise InvalidInputError(
                    f"{name[:60]}: a search-space file is named SECTION.int, SECTION.float or "
                    f"SECTION.set, and the sections are {', '.join(SECTIONS)}"
                )
            for number, line in enumerate(files[name].removeprefix("\ufeff").splitlines(), 1):
                if line.strip()[:1] not in ("", "#"):
                    self._add(section, kind, line, f"{name}, line {number}")
        if not self.knobs:
            raise InvalidInputError("the search space has no parameter; add a line such as a=1,10")
        self.parameters = [knob.parameter for knob in self.knobs.values()]
        self.space = Space(self.parameters)

    def profile_text(self, settings: Mapping[str, str]) -> str:
        sections: dict[str, list[str]] = {
            "main": ["summary=auto-generated profile", "include=openshift-default"]
        }
        for name, knob in self.knobs.items():
            value = f"{Decimal(settings[name]):.2f}" if knob.type == "float" else settings[name]
            sections.setdefault(knob.section, []).append(f"{knob.key}={value}")
        return "\n".join(
            "\n".join([f"[{section}]", *lines, ""]) for section, lines in sections.items()
        )

    def _add(self, section: str, kind: str, line: str, field: str) -> None:
        key, _, rest = (part.strip() for part in line.partition("="))
        name, parts = f"{section}/{key}", [part.strip() for part in rest.split(",")]
        if not (_KEY.fullmatch(key) and all(parts)) or len(line) > _MAX_LINE_CHARACTERS:
            raise InvalidInputError(f"{field}: {line[:60]!r} must be NAME=VALUE,VALUE")
        if name in self.knobs:
            raise InvalidInputError(f"{field}: {key} is given twice; keep one")
        if len(self.knobs) == _MAX_PARAMETERS:
            raise InvalidInputError(f"{field}: give at most {_MAX_PARAMETERS} parameters")
        parameter = _parameter(name, kind, parts, field)
        dimension_of(parameter, field)
        self.knobs[name] = Knob(section, key, kind, parameter)


def tuned_object(profile_text: str) -> dict[str, Any]:
    """What OpenShift's Node Tuning Operator is given for one round of a search."""
    recommendation = {
        "match": [{"label": "profile", "value": AUTO_TUNED}],
        "priority": 0,
        "profile": AUTO_TUNED,
        "operand": {"debug": False},
    }
    return {
        "apiVersion": "tuned.openshift.io/v1",
        "kind": "Tuned",
        "metadata": {"name": AUTO_TUNED, "namespace": TUNED_NAMESPACE},
        "spec": {
            "profile": [{"name": AUTO_TUNED, "data": profile_text}],
            "recommend": [recommendation],
        },
    }


def _parameter(name: str, kind: str, parts: list[str], field: str) -> Parameter:
    if kind == "set":
        if len(parts) > _MAX_SET_VALUES:
            raise InvalidInputError(f"{field}: a set has at most {_MAX_SET_VALUES} values")
        return Parameter(name, choices=parts)
    numbers = [decimal(part, field) for part in parts]
    if kind == "int":
        if len(numbers) not in (2, 3) or any(n != math.floor(n) for n in numbers):
            raise InvalidInputError(f"{field}: give MIN,MAX or MIN,MAX,STEP in whole numbers")
        low, high, step = (str(int(number)) for number in [*numbers, Decimal(1)][:3])
        return Parameter(name, low=low, high=high, step=step)
    if len(numbers) != 2 or max(map(abs, numbers)) > 10**12:
        raise InvalidInputError(f"{field}: give MIN,MAX, each of 12 digits at most")
    # A profile has two decimals, so no finer value could be told from its neighbours.
    return Parameter(
        name,
        low=str(numbers[0].quantize(_HUNDREDTH, ROUND_CEILING)),
        high=str(numbers[1].quantize(_HUNDREDTH, ROUND_FLOOR)),
        step=str(_HUNDREDTH),
    )
