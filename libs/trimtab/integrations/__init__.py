"""Teaches the probe frameworks. An integration is a function that takes a `Job` and hooks into one.

It is called once, right after the framework's module has been imported, and uses only the job's
public methods. This file is loaded by every Python under `trimtab run`, so it imports little.

`accelerate` is a short one to start from, and `_wrapping` has the tools that they share.
"""

import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from trimtab._job import Job

__all__ = ["guarded", "register"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

# For each integration here: its level (see `register`), and the modules whose import sets it off.
_BUILT_IN: dict[str, tuple[int, list[str]]] = {
    "pytorch": (0, ["torch"]),
    "safetensors": (0, ["safetensors.torch"]),
    "accelerate": (1, ["accelerate.accelerator"]),
    "deepspeed": (1, ["deepspeed.runtime.engine"]),
    "jax": (1, ["jax"]),
    "huggingface": (2, ["transformers.trainer"]),
    "lightning": (2, ["lightning.pytorch", "pytorch_lightning"]),
}

_waiting: dict[str, list[Callable[[], object]]] = {}
_is_loaded = False
# The level of the integration that is being installed. What it registers inherits that.
_level = 3


def register(module: str, install: "Callable[[Job], object]", *, level: int | None = None) -> None:
    """Call `install` once `module` has been imported, which is now if it has.

    Where two integrations mark steps, the higher level may take them over. A script's own come
    above those that are built in.
    """
    after_import(module, functools.partial(_install, install, _level if level is None else level))


def after_import(module: str, run: Callable[[], object]) -> None:
    """Call `run` once `module` has been imported. Its errors go to whoever imports the module."""
    if module in sys.modules:
        run()
        return
    _waiting.setdefault(module, []).append(run)
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


def guarded(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """Keeps a function's errors from the job, which must go on even if the framework changed."""
    has_failed = False

    @functools.wraps(function)
    def guard(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        nonlocal has_failed
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not has_failed:
                import logging

                logging.getLogger("trimtab").warning(
                    "trimtab: part of this job is not seen, and it goes on unchanged: %r", error
                )
            has_failed = True
            return None

    return guard


def load_built_in() -> None:
    global _is_loaded
    if not _is_loaded:
        _is_loaded = True
        for name, (level, modules) in _BUILT_IN.items():
            for module in modules:
                register(module, functools.partial(_install_built_in, name), level=level)


def _install_built_in(name: str, job: "Job") -> None:
    importlib.import_module(f"{__name__}.{name}").install(job)


@guarded
def _install(install: "Callable[[Job], object]", level: int) -> None:
    global _level
    from trimtab._job import job_for_integration
    from trimtab_core.switches import is_disabled

    outer, _level = _level, level
    try:
        if not is_disabled():
            install(job_for_integration(level))
    finally:
        _level = outer


class _AfterImport:
    """An import finder that wraps another finder's loader, to learn when the module has run."""

    def __init__(self) -> None:
        # Other tools have finders of this kind, which ask all the rest in turn, and so us again.
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for run in _waiting.pop(name, ()):
            run()
