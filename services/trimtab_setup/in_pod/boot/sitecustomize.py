"""Loaded by the Pythons of a container whose command only its image knows.

It puts back the PYTHONPATH that the image had. If this Python is the job, it then starts it again
under the launcher. Any Python may load this file, even Python 2.
"""
# ruff: noqa: PTH100, PTH115, PTH118, PTH119, PTH120, PTH123, UP031 - Python 2 has nothing newer
# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SAVED = "TRIMTAB_SAVED_PYTHONPATH"


def _read(path):
    with open(path, "rb") as file:
        return file.read()


def _text(data):
    return os.fsdecode(data) if hasattr(os, "fsdecode") else data


def _restore_path():
    """Returns the variable as it would have been, with whatever a script has added to it."""
    try:
        saved = _text(_read(os.environ.pop(_SAVED)))
    except Exception:
        saved = ""
    value = os.environ.pop("PYTHONPATH", "").replace(_HERE, saved)
    if value:
        os.environ["PYTHONPATH"] = value
    if _HERE in sys.path:
        at = sys.path.index(_HERE)
        sys.path[at : at + 1] = [os.path.abspath(each) for each in saved.split(":") if value]
    return value


def _is_the_job(words):
    """A probe, a hook and `kubectl exec` are not beneath the container's first process."""
    if not os.path.basename(os.readlink("/proc/self/exe")).startswith(("python", "pypy")):
        return False  # Another program has Python built in.
    pid = os.getpid()
    # An entry point's script may also ask Python small questions, and install packages.
    begins = [os.path.basename(word).rstrip("0123456789.") for word in words[1:3]]
    if pid != 1 and (not begins or set(begins) & {"-", "-c", "pip", "venv"}):
        return False
    while pid > 1:
        pid = int(_read("/proc/%d/stat" % pid).rpartition(b")")[2].split()[1])
    return pid == 1


def _start_under_launcher(pythonpath):
    words = [_text(word) for word in _read("/proc/self/cmdline").split(b"\0")[:-1]]
    if "TRIMTAB_LAUNCHER" in os.environ or not _is_the_job(words):
        return
    # Python changes some variables as it starts, so these are the ones that it was given.
    given = [_text(each).partition("=") for each in _read("/proc/self/environ").split(b"\0")]
    variables = {name: value for name, _, value in given if name not in ("", _SAVED, "PYTHONPATH")}
    if pythonpath:
        variables["PYTHONPATH"] = pythonpath
    run = os.path.join(os.path.dirname(_HERE), "run")
    os.execve(run, [run, sys.executable or words[0]] + words[1:], variables)  # noqa: RUF005


_pythonpath = _restore_path()
try:  # noqa: SIM105
    _start_under_launcher(_pythonpath)
except Exception:  # The job then goes on in this Python, unwatched.
    pass

# Python loads only the first `sitecustomize` on its path, and the image may have one of its own.
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
