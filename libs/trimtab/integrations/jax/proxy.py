"""Stands in for compiled functions, so that the loop hears of each call."""

import sys
from operator import itemgetter
from types import MethodType
from typing import Any

from trimtab.integrations import guarded
from trimtab.integrations.jax.functions import Function
from trimtab.integrations.jax.loop import Loop

# What these compile are operations, such as `jnp.where`, and never a script's step.
_OPERATION_LIBRARIES = frozenset({"jax", "jaxlib", "optax", "chex", "orbax"})


def compile_with_proxy(loop: Loop, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Handles a call of `jax.jit` or `jax.pmap`, which may be given only options."""
    result = original(*args, **kwargs)
    # The frame between this one and the caller's is that of `intercept`.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    if caller.partition(".")[0] in _OPERATION_LIBRARIES:
        return result
    if args or "fun" in kwargs:
        return _proxy(loop, result) or result
    return lambda fun: _proxy(loop, compiled := result(fun)) or compiled


@guarded
def _proxy(loop: Loop, compiled: Any) -> "_Proxy | None":
    function = loop.function_for(compiled)
    return None if function is None else _Proxy(compiled, function, loop)


class _Proxy:
    """Stands for a compiled function, and shares its attributes."""

    __slots__ = ("__dict__", "__weakref__", "_trimtab")
    _trimtab: tuple[Any, Function, Loop]

    def __init__(self, compiled: Any, function: Function, loop: Loop) -> None:
        self._trimtab = compiled, function, loop
        self.__dict__ = compiled.__dict__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled, function, loop = self._trimtab
        if not loop.begin_call(function, args, kwargs):
            return compiled(*args, **kwargs)
        try:
            result = compiled(*args, **kwargs)
        except BaseException:
            loop.abandon_call()
            raise
        loop.end_call(function, result)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_trimtab")[0], name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._trimtab[0])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the compiled function alone, so it loads where Trimtab is absent."""
        return itemgetter(0), ((self._trimtab[0],),)

    def __repr__(self) -> str:
        return repr(self._trimtab[0])
