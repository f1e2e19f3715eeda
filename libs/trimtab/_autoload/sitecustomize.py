"""Loaded by every Python under `trimtab run`, which puts this folder on PYTHONPATH.

It makes `trimtab` the launcher's own copy, so that the probe and the launcher always agree, and
nothing else of the launcher's becomes importable. Any Python may load this file, even Python 2.
"""
# ruff: noqa: PTH120, UP036 - pathlib would slow every Python's start

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100
sys.path[:] = [folder for folder in sys.path if os.path.normpath(folder) != _HERE]

if sys.version_info >= (3, 10):
    from importlib.machinery import PathFinder

    class _OurPackages:
        @staticmethod
        def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
            if name in ("trimtab", "trimtab_core", "trimtab_protos"):
                return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_HERE))])
            return None

    sys.meta_path.insert(0, _OurPackages)
    import trimtab.integrations
    from trimtab.probe import last_words

    last_words.begin()
    trimtab.integrations.register(last_words.LOADER_MODULE, last_words.watch_loader_workers)
    trimtab.integrations.load_built_in()
    # A job that is only watched loads neither of these.
    if "TRIMTAB_MEASURED" in os.environ:
        import trimtab.trial

        trimtab.trial.install()
    elif "TRIMTAB_SETTINGS" in os.environ:
        import trimtab.settings

        trimtab.settings.install()
    if "TRIMTAB_PTRACER" in os.environ:
        import trimtab.probe.ptracer

        trimtab.probe.ptracer.admit_launcher()

# Python loads only the first `sitecustomize` on its path, and the job may have one of its own.
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
