"""Keeps the garbage collector from walking, again and again, all that the job loaded at its start.

The collector stays on and the heap is frozen once, so what is never freed cannot grow. This also
makes a script's own calls of `gc.collect()` cheap.
"""

import atexit
import gc

from trimtab.settings.hooks import after_first_step
from trimtab.settings.setting import BOOLEAN, Handle, Setting


def install(handle: Handle) -> None:
    def freeze() -> None:
        handle.report(False)
        if handle.wanted == "true":
            gc.collect()
            gc.freeze()
            # A file that only a frozen cycle holds would never be flushed.
            atexit.register(gc.unfreeze)

    after_first_step(freeze)


SETTING = Setting(
    "gc_freeze",
    "leaving what was loaded at the start out of garbage collections",
    takes=BOOLEAN,
    causes=("garbage_collection",),
    install=install,
    propose=lambda had, machine: ["true"],
    edit=lambda value, seen: "Call gc.collect() and gc.freeze() once, after the first step.",
)
