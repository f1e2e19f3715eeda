"""Turns off the debug modes that the integrations report, however the job turned them on."""

import functools
import os
import sys
from typing import Any

from trimtab.integrations._wrapping import intercept
from trimtab.settings.hooks import (
    after_each_step,
    on_variable,
    steps_made,
    users_line,
    when_imported,
)
from trimtab.settings.setting import NOWHERE, Effect, Handle, Setting, Site

_JAX_OPTIONS = ("debug_nans", "debug_infs", "disable_jit")
# Each variable, with the value that turns its mode off.
_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "0",
    "TORCH_DISTRIBUTED_DEBUG": "OFF",
    **{f"JAX_{option.upper()}": "0" for option in _JAX_OPTIONS},
}
_OFF = ("", "0", "off", "false", "no", "n", "f", "info")
# Tells the processes that a launcher starts which variables were on before it turned them off.
_HAD_VARIABLE = "TRIMTAB_DEBUG_BEFORE"
# A profiler keeps these first steps, so that the script still has something to print or export.
_PROFILED_STEPS = 2


class _Modes:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._turns_off = handle.wanted == "off"
        self._found: dict[str, Site] = {}
        self._profiler: Any = None
        self._profiler_site = NOWHERE
        for name in os.environ.get(_HAD_VARIABLE, "").split():
            self._allows(name, NOWHERE)
        for name in _VARIABLES:
            if name in os.environ:
                os.environ[name] = self._on_variable(name, os.environ[name])
            on_variable(name, functools.partial(self._on_variable, name))
        when_imported("torch", self._hook_torch)
        when_imported("jax", self._hook_jax)
        after_each_step(lambda *_: self._pause_profiler())

    def _allows(self, mode: str, site: Site) -> bool:
        """Notes that the job turns a mode on, and says whether it may."""
        if mode not in self._found:
            self._found[mode] = site
            first = next((each for each in self._found.values() if each.file), NOWHERE)
            compiles = any("disable_jit" in each.lower() for each in self._found)
            self._handle.report(
                "on",
                first._replace(via=", ".join(self._found)),
                effect=Effect.ROUNDING if compiles else Effect.NOTHING,
                weight=len(self._found),
            )
        return not self._turns_off

    def _on_variable(self, name: str, value: str) -> str:
        if value.lower() in _OFF or self._allows(name, users_line()):
            return value
        os.environ[_HAD_VARIABLE] = " ".join(each for each in self._found if each in _VARIABLES)
        return _VARIABLES[name]

    def _hook_torch(self, torch: Any) -> None:
        def set_anomaly(original: Any, mode: bool, *args: Any, **kwargs: Any) -> None:
            name = "anomaly detection"
            site = self._found.get(name) or users_line() if mode else NOWHERE
            original(mode and self._allows(name, site), *args, **kwargs)

        intercept(torch, "set_anomaly_enabled", set_anomaly)
        profile = torch.autograd.profiler.profile
        if hasattr(profile, "toggle_collection_dynamic"):
            intercept(profile, "_start_trace", self._on_profiler_start)
            intercept(profile, "__exit__", self._on_profiler_stop)

    def _on_profiler_start(self, original: Any, profiler: Any) -> None:
        original(profiler)
        self._profiler, self._profiler_site = profiler, users_line()

    def _on_profiler_stop(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._profiler = None
        return original(*args, **kwargs)

    def _pause_profiler(self) -> None:
        if self._profiler is not None and steps_made() >= _PROFILED_STEPS:
            profiler, self._profiler = self._profiler, None
            if not self._allows("torch.profiler", self._profiler_site):
                profiler.toggle_collection_dynamic(False, profiler.kineto_activities)

    def _hook_jax(self, jax: Any) -> None:
        def update(original: Any, name: str, val: Any) -> None:
            is_a_mode = name.removeprefix("jax_") in _JAX_OPTIONS and val
            original(name, self._allows(name, users_line()) if is_a_mode else val)

        def enter(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_on = next(iter((*args, *kwargs.values())), True)
            is_the_scripts = not str(sys._getframe(2).f_globals.get("__name__")).startswith("jax")
            if is_on and is_the_scripts:
                is_on = self._allows(name, self._found.get(name) or users_line())
            return original(is_on)

        intercept(jax.config, "update", update)
        for option in _JAX_OPTIONS:
            setattr(jax, option, _Switch(getattr(jax, option), f"jax_{option}", enter))


class _Switch:
    """Stands for an option of JAX, which makes context managers and also holds a value."""

    def __init__(self, option: Any, name: str, enter: Any) -> None:
        self._option, self._name, self._enter = option, name, enter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._enter(self._name, self._option, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._option, name)


def install(handle: Handle) -> None:
    _Modes(handle)


SETTING = Setting(
    "debug_modes",
    "anomaly detection, a running profiler, blocking launches and JAX's checks",
    takes=("off", "on"),
    causes=("debug_mode",),
    install=install,
    propose=lambda had, machine: ["off"],
    edit=lambda value, seen: f"Remove what turns on {seen.via or 'the debug mode'}.",
    effect=Effect.ROUNDING,
)
