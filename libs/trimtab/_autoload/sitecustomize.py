"""Loaded by every Python under `trimtab run --torch`, which puts this folder on PYTHONPATH.

It traces PyTorch once the program has imported it, and costs other programs next to nothing.
Any Python may load this file, so it imports nothing of Trimtab's until then.
"""

import importlib.machinery
import importlib.util
import os.path
import sys
from types import ModuleType


def _trace() -> None:
    try:
        import trimtab

        trimtab.trace_torch()
    except Exception as error:
        print(
            f"trimtab: cannot trace PyTorch in {sys.executable}: {error!r}. "
            "Install Trimtab's SDK there. The program runs on untraced.",
            file=sys.stderr,
        )


class _TraceAfterImport:
    """A finder that finds nothing itself, and calls `_trace` when `torch` has been executed."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _TraceAfterImport))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _trace()


def _load_the_one_we_hide() -> None:
    """Python loads only the first `sitecustomize` on its path, and the system may have one."""
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every Python's start
    others = [folder for folder in sys.path if os.path.normpath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _TraceAfterImport())
_load_the_one_we_hide()
