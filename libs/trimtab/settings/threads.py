"""The threads that each rank computes with on the CPU."""

import os
import sys
from typing import Any

from trimtab.integrations._wrapping import intercept
from trimtab.settings.hooks import after_first_step, on_variable, users_line, when_imported
from trimtab.settings.setting import NOWHERE, Effect, Handle, Machine, Observation, Setting

# The last one sizes the pool of JAX's CPU backend.
_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")
# Keeps the count that the caller's environment had, before the wanted one took its place.
_HAD_VARIABLE = "TRIMTAB_THREADS_BEFORE"
_CALL = "torch.set_num_threads"


class _Threads:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._had = os.environ.get(_HAD_VARIABLE, os.environ.get(_VARIABLES[0], ""))
        self._site = NOWHERE
        for name in _VARIABLES:
            if handle.wanted:
                os.environ[name] = handle.wanted
            on_variable(name, self._on_variable)
        when_imported("torch", lambda torch: intercept(torch, "set_num_threads", self._on_call))
        after_first_step(self._report)

    def _on_variable(self, value: str) -> str:
        if self._site.via != _CALL:
            self._had, self._site = value, users_line()
        return self._handle.wanted or value

    def _on_call(self, original: Any, count: int) -> None:
        # A loader's worker keeps to one thread.
        is_starting = sys._getframe(2).f_globals.get("__name__") == "torch.utils.data._utils.worker"
        if is_starting or sys.modules["torch"].utils.data.get_worker_info() is not None:
            original(count)
        else:
            self._had, self._site = str(count), users_line()._replace(via=_CALL)
            original(int(self._handle.wanted or count))

    def _report(self) -> None:
        had, site = self._had, self._site
        if "jax" in sys.modules and site.via != _CALL:
            site = site._replace(via="jax")
            had = had if self._handle.wanted else os.environ.get(_VARIABLES[-1], "")
        elif "torch" in sys.modules and not self._handle.wanted:
            had = str(sys.modules["torch"].get_num_threads())
        self._handle.report(had if had.isdigit() else len(os.sched_getaffinity(0)), site)


def install(handle: Handle) -> None:
    _Threads(handle)


def propose(had: str, machine: Machine) -> list[int]:
    cores = machine.cores_per_rank
    return [cores, max(1, cores // 2), max(1, cores // 8)]


def edit(value: str, seen: Observation) -> str:
    if seen.via == _CALL:
        return f"Call {_CALL}({value})."
    names = _VARIABLES[-1:] if seen.via == "jax" else _VARIABLES[:-1]
    assignments = " ".join(f"{name}={value}" for name in names)
    own = ", and remove the script's own value" if seen.file else ""
    return f"Set {assignments} in the job's environment{own}."


SETTING = Setting(
    "threads",
    "the threads that each rank computes with on the CPU",
    takes=range(1, 4097),
    causes=("host_contention", "data_loader"),
    install=install,
    propose=propose,
    edit=edit,
    effect=Effect.ROUNDING,
    variables=lambda value, present: {
        _HAD_VARIABLE: present.get(_VARIABLES[0], ""),
        **dict.fromkeys(_VARIABLES, value),
    },
)
