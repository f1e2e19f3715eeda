"""How many new objects it takes to start a garbage collection."""

import gc
import os

from trimtab.integrations._wrapping import intercept
from trimtab.probe.account import Account
from trimtab.settings.hooks import after_each_step, users_line
from trimtab.settings.setting import NOWHERE, Handle, Setting
from trimtab_core import proc

# A few objects in a cycle can hold large tensors, so growth of this much also starts a collection.
_GROWTH = 1.1
_LEAST_GROWTH_BYTES = 64 * 2**20
_HIGH = 100_000


class _Threshold:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._had, self._site = gc.get_threshold()[0], NOWHERE
        self._set = gc.set_threshold
        self._collect_at = 0.0
        intercept(gc, "set_threshold", self._on_call)
        after_each_step(self._after_step)

    def _on_call(self, original: object, first: int, *others: int) -> None:
        self._had, self._site = first, users_line()
        self._set(int(self._handle.wanted or first) if self._collect_at else first, *others)

    def _after_step(self, count: int, account: Account, work: float) -> None:
        handle = self._handle
        if count == 1 and not (gc.isenabled() and self._had):
            handle.refuse(self._had, "the job has turned the collector off", self._site)
        elif count == 1:
            handle.report(self._had, self._site)
            if handle.wanted is not None:
                self._set(int(handle.wanted))
                self._note_memory()
        elif self._collect_at and _resident_bytes() > self._collect_at:
            gc.collect()
            self._note_memory()

    def _note_memory(self) -> None:
        held = _resident_bytes()
        self._collect_at = max(_GROWTH * held, held + _LEAST_GROWTH_BYTES)


def _resident_bytes() -> int:
    return int(proc.read("/proc/self/statm").split()[1]) * os.sysconf("SC_PAGESIZE")


def install(handle: Handle) -> None:
    _Threshold(handle)


SETTING = Setting(
    "gc_threshold",
    "the new objects that start a garbage collection",
    takes=range(1, 10**7 + 1),
    causes=("garbage_collection",),
    install=install,
    propose=lambda had, machine: [_HIGH] if int(had) < _HIGH else [],
    edit=lambda value, seen: (
        f"Call gc.set_threshold({value}), and gc.collect() now and then if the memory grows."
    ),
)
