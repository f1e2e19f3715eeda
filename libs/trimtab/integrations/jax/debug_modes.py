"""Reports the options of JAX that slow a job down."""

from operator import attrgetter
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations._wrapping import intercept

# Each mode, with the modules whose frames are its cost.
_DEBUG_MODES = {
    "jax_debug_nans": ("jax._src.api", "jax._src.dispatch"),
    "jax_debug_infs": ("jax._src.api", "jax._src.dispatch"),
    "jax_disable_jit": ("jax",),
}


class DebugModes:
    """`config.update` gives the script's line. Variables and `with` blocks are seen at a step."""

    def __init__(self, job: Job, config: Any) -> None:
        self._job = job
        self._config = config
        self._read = attrgetter(*_DEBUG_MODES)
        self._values = (False,) * len(_DEBUG_MODES)
        intercept(config, "update", self._on_update)

    def _on_update(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.check()
        return result

    @guarded
    def check(self) -> None:
        values = self._read(self._config)
        if values == self._values:
            return
        for (name, modules), was, now in zip(
            _DEBUG_MODES.items(), self._values, values, strict=True
        ):
            if now != was:
                cure = f"Turn {name} off, except while you debug."
                self._job.debug_mode(name, on=bool(now), cure=cure, modules=modules)
        self._values = values
