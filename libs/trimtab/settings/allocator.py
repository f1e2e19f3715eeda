"""Where memory comes from. By default glibc gives each large tensor's pages back to the kernel, so
every step pays to have them zeroed and mapped again."""

import os
from collections.abc import Mapping

from trimtab.settings.hooks import after_first_step
from trimtab.settings.setting import Handle, Machine, Observation, Setting

_LIBRARIES = {"tcmalloc": ("tcmalloc_minimal", "tcmalloc"), "jemalloc": ("jemalloc",)}
_RETAIN = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
_CUDA_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_EXPANDABLE = "expandable_segments:True"
_HAD_VARIABLE = "TRIMTAB_ALLOCATOR_BEFORE"


def _in_use(environment: Mapping[str, str]) -> str:
    preloaded = [name for name in _LIBRARIES if name in environment.get("LD_PRELOAD", "")]
    if preloaded:
        return preloaded[0]
    if _RETAIN.items() <= environment.items():
        return "retain"
    return "default"


def _library(value: str) -> str | None:
    from ctypes.util import find_library

    return next(filter(None, map(find_library, _LIBRARIES[value])), None)


def _variables(value: str, present: Mapping[str, str]) -> dict[str, str]:
    if value == "retain":
        return _RETAIN
    if value == "expandable_segments":
        return {_CUDA_VARIABLE: ",".join(filter(None, (present.get(_CUDA_VARIABLE), _EXPANDABLE)))}
    if value in _LIBRARIES and (library := _library(value)):
        return {"LD_PRELOAD": f"{present.get('LD_PRELOAD', '')} {library}".strip()}
    return {}


def install(handle: Handle) -> None:
    at_start = _in_use(os.environ)
    had = os.environ.get(_HAD_VARIABLE, at_start)

    def report() -> None:
        if handle.wanted == "expandable_segments":
            is_in_use = _EXPANDABLE in os.environ.get(_CUDA_VARIABLE, "")
        else:
            is_in_use = handle.wanted in (None, at_start)
        if is_in_use:
            handle.report(had)
        else:
            handle.refuse(had, f"{handle.wanted} is not installed, or the job chooses another")

    after_first_step(report)


def propose(had: str, machine: Machine) -> list[str]:
    on_gpu = ["expandable_segments"] if machine.has_gpu else []
    return [*on_gpu, "retain", *filter(_library, _LIBRARIES)] if had == "default" else on_gpu


def edit(value: str, seen: Observation) -> str:
    assignments = " ".join(f"{name}={text}" for name, text in _variables(value, {}).items())
    return f"Set {assignments} in the job's environment."


SETTING = Setting(
    "allocator",
    "the memory allocator, and whether it keeps freed pages",
    takes=("default", "retain", *_LIBRARIES, "expandable_segments"),
    causes=(),
    install=install,
    propose=propose,
    edit=edit,
    variables=lambda value, present: {
        _HAD_VARIABLE: _in_use(present),
        **_variables(value, present),
    },
)
