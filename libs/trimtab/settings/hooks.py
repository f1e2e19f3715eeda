"""The places at which settings reach into a job: imports, calls, variables and the ends of steps.

A job that is only watched has none of these hooks, and pays nothing for them.
"""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from trimtab.integrations import after_import, guarded
from trimtab.integrations._wrapping import intercept
from trimtab.probe.account import Account
from trimtab.probe.frames import OUR_FOLDERS
from trimtab.settings.setting import NOWHERE, Site

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"  # noqa: PTH120

_step_listeners: list[Callable[[int, Account, float], object]] = []
_steps = 0
_variable_listeners: dict[str, Callable[[str], str]] = {}


def when_imported(module: str, install: Callable[[Any], object]) -> None:
    after_import(module, guarded(lambda: install(sys.modules[module])))


def after_each_step(listener: Callable[[int, Account, float], object]) -> None:
    """The listener gets the count of this process's steps, their account, and this one's work."""
    if not _step_listeners:
        intercept(Account, "end_step", _end_step)
        os.register_at_fork(after_in_child=_forget_steps)
    _step_listeners.append(guarded(listener))


def after_first_step(listener: Callable[[], object]) -> None:
    """By then the script has set itself up, and the process has shown that it is a rank."""
    after_each_step(lambda count, account, work: count == 1 and listener())


def steps_made() -> int:
    return _steps


def _end_step(original: Any, account: Account, number: int, work: float, now: int) -> None:
    global _steps
    _steps += 1
    for listener in _step_listeners:
        listener(_steps, account, work)
    original(account, number, work, now)


def _forget_steps() -> None:
    global _steps
    _steps = 0


def before_call(owner: Any, name: str, change: Callable[[dict[str, Any]], object]) -> None:
    """Lets `change` read and alter the arguments of each call, by name, however they were given."""
    signature = inspect.signature(getattr(owner, name))

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)  # It says best what is wrong with the call.
        change(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    intercept(owner, name, call)


def on_variable(name: str, choose: Callable[[str], str]) -> None:
    """When the script sets this variable, `choose` is given its value and returns the real one."""
    if not _variable_listeners:
        intercept(type(os.environ), "__setitem__", _set_variable)
    _variable_listeners[name] = choose


def _set_variable(original: Any, environment: Any, name: Any, value: Any) -> None:
    choose = _variable_listeners.get(name) if isinstance(value, str) else None
    original(environment, name, choose(value) if choose else value)


@functools.cache
def is_users_file(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (is_installed or file.startswith((_STANDARD_LIBRARY, "<frozen", *OUR_FOLDERS)))


def users_line() -> Site:
    """The innermost line of the user's on the stack, and the library that this line called."""
    via = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        # A dataclass's `__init__` has no file.
        if file.startswith("<"):
            continue
        if module == "__main__" or is_users_file(file):
            return Site(os.path.abspath(file), line, via)  # noqa: PTH100
        if not file.startswith((_STANDARD_LIBRARY, *OUR_FOLDERS)):
            via = module.partition(".")[0]
    return NOWHERE
