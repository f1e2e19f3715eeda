"""What Trimtab can change in an unedited job. Each setting is a file here, and a line below.

`setting` gives the contract, and `hooks` the tools that the settings share. This package needs only
the standard library, since it runs in the job's own Python.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from trimtab.integrations import guarded
from trimtab.settings import (
    allocator,
    batch_size,
    bucket_cap_mb,
    compilation,
    debug_modes,
    find_unused_parameters,
    fused_optimizer,
    gc_freeze,
    gc_threshold,
    num_workers,
    persistent_workers,
    pin_memory,
    precision,
    prefetch_factor,
    threads,
)
from trimtab.settings.setting import Handle, Observation, Setting, State
from trimtab_core.errors import InvalidInputError

# They are installed in this order, so the settings that depend on a loader's workers come later.
SETTINGS: Mapping[str, Setting] = {
    each.name: each
    for each in (
        num_workers.SETTING,
        prefetch_factor.SETTING,
        pin_memory.SETTING,
        threads.SETTING,
        gc_freeze.SETTING,
        gc_threshold.SETTING,
        debug_modes.SETTING,
        allocator.SETTING,
        bucket_cap_mb.SETTING,
        persistent_workers.SETTING,
        compilation.SETTING,
        precision.SETTING,
        fused_optimizer.SETTING,
        batch_size.SETTING,
        find_unused_parameters.SETTING,
    )
}

# Holds the wanted values as a JSON object. A Python that has the probe installs them as it starts.
SETTINGS_VARIABLE = "TRIMTAB_SETTINGS"

_told: set[tuple[str, str]] = set()


def settings_among(parameters: Iterable[str], command: Sequence[str]) -> list[str]:
    """The parameters that name a setting. One that the command mentions is the command's own."""
    names = (name for name in parameters if name in SETTINGS)
    return [name for name in names if not any(f"{{{name}}}" in word for word in command)]


def check_settings(values: Mapping[str, str], field: str) -> None:
    for name, value in values.items():
        if name not in SETTINGS:
            raise InvalidInputError(
                f"{field}: {name[:60]!r} is not a setting; use one of {', '.join(SETTINGS)}"
            )
        if not SETTINGS[name].accepts(value):
            takes = SETTINGS[name].takes
            cure = (
                f"a whole number from {takes[0]} to {takes[-1]}"
                if isinstance(takes, range)
                else " or ".join(takes)
            )
            raise InvalidInputError(f"{field}: {name} cannot be {value[:60]!r}; use {cure}")


def environment_for(values: Mapping[str, str], present: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `present`, so that a job with the probe runs with these values."""
    check_settings(values, "settings")
    added = {SETTINGS_VARIABLE: json.dumps(dict(values))}
    for name, value in values.items():
        added |= SETTINGS[name].variables(value, {**present, **added})
    return added


def install(tell: Callable[[str, Observation, float], None] | None = None) -> None:
    """Applies the wanted settings to this process. With `tell`, the others look and report too."""
    wanted = json.loads(os.environ.get(SETTINGS_VARIABLE) or "{}")
    for name, setting in SETTINGS.items():
        if tell is not None or name in wanted:
            report = functools.partial(tell or _warn_of_refusal, name)
            guarded(setting.install)(Handle(wanted.get(name), setting.effect, report))


def _warn_of_refusal(name: str, seen: Observation, weight: float) -> None:
    if seen.state is State.REFUSED and (name, seen.reason) not in _told:
        _told.add((name, seen.reason))
        where = f" at {seen.file}:{seen.line}" if seen.file else ""
        print(f"trimtab: {name} stays at {seen.had}{where}: {seen.reason}.", file=sys.stderr)
