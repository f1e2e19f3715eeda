"""JAX: steps, evaluation and work in loops that have no marks, compilation, and debug modes.

JAX has no hook for a call of a compiled function, so `jax.jit` and `jax.pmap` return a `proxy`.
It reports each call to the `loop`, which finds the steps from what `functions` has learnt.
"""

import sys
import threading
from functools import partial
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded, register
from trimtab.integrations._wrapping import Block, enclose, intercept
from trimtab.integrations.jax.debug_modes import DebugModes
from trimtab.integrations.jax.loop import Loop
from trimtab.integrations.jax.proxy import compile_with_proxy

_COMPILATION_EVENTS = "/jax/core/compile/"
# For each module: its classes that save, if any, and their methods or else its functions.
_SAVES = {
    "orbax.checkpoint": (
        ("CheckpointManager", "Checkpointer", "AsyncCheckpointer"),
        ("save", "wait_until_finished"),
    ),
    "flax.training.checkpoints": ((), ("save_checkpoint", "save_checkpoint_multiprocess")),
    "equinox": ((), ("tree_serialise_leaves",)),
}


def install(job: Job) -> None:
    jax = sys.modules["jax"]
    _watch_compilation(job, jax.monitoring)
    modes = DebugModes(job, jax.config)
    # A module that is in `sys.modules` now is importing JAX, and is only half made.
    importing = [name for name in _SAVES if name in sys.modules]
    _register_saves([name for name in _SAVES if name not in importing])
    is_top_level = getattr(sys.modules.get("jax._src.core"), "trace_state_clean", None)
    if is_top_level is not None:
        loop = Loop(job, jax.tree_util, is_top_level, modes, partial(_register_saves, importing))
        intercept(jax, "jit", partial(compile_with_proxy, loop))
        intercept(jax, "pmap", partial(compile_with_proxy, loop))


def _register_saves(names: list[str]) -> None:
    for name in names:
        register(name, partial(_watch_saves, name))


def _watch_saves(name: str, job: Job) -> None:
    module, (classes, functions) = sys.modules[name], _SAVES[name]
    for owner in [getattr(module, each, None) for each in classes] or [module]:
        enclose(owner, functions, job.checkpoint)


def _watch_compilation(job: Job, monitoring: Any) -> None:
    open_blocks: dict[int, list[Block]] = {}

    @guarded
    def on_start(event: str, value: float, **_: Any) -> None:
        if event.startswith(_COMPILATION_EVENTS):
            block = job.compilation()
            open_blocks.setdefault(threading.get_ident(), []).append(block)
            block.__enter__()

    @guarded
    def on_end(event: str, seconds: float, **_: Any) -> None:
        if not event.startswith(_COMPILATION_EVENTS):
            return
        if blocks := open_blocks.get(threading.get_ident()):
            blocks.pop().__exit__(None, None, None)
        else:
            job.spent("compilation", seconds)

    # Older versions announce only the end.
    if hasattr(monitoring, "register_scalar_listener"):
        monitoring.register_scalar_listener(on_start)
    monitoring.register_event_duration_secs_listener(on_end)
