"""Infers steps and evaluation from the order of a script's calls of compiled functions.

The step function, or leader, is the one that is called again and again and takes back the most of
its own outputs. Where none takes any back, as in inference, it is the one with the largest inputs.
"""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations._wrapping import OpenBlock
from trimtab.integrations.jax.debug_modes import DebugModes
from trimtab.integrations.jax.functions import Function

_MAX_FUNCTIONS = 1000
# Keeping an output of this size alive costs nothing.
_SMALL_ELEMENTS = 1024
# A function that does not train becomes the step function only after so many calls or seconds, if
# another may yet be the one.
_PATIENCE_CALLS = 100
_PATIENCE_SECONDS = 30.0
# A function waits for a weightier one that was among so many of the latest calls.
_RECENT_CALLS = 16
# A function without parameters that is called more often in one step is the script's own Python.
_MAX_HELPER_CALLS = 4


class Loop:
    """Finds the step function among the outermost compiled calls of one thread, and marks them.

    A step lasts from the end of one call of the step function to the end of the next. A call only
    queues the work, and the script waits for it somewhere in between.
    """

    def __init__(
        self,
        job: Job,
        trees: Any,
        is_top_level: Callable[[], bool],
        modes: DebugModes,
        on_first_step: Callable[[], None],
    ) -> None:
        self._job = job
        self._trees = trees
        self._is_top_level = is_top_level
        self._modes = modes
        self._on_first_step = on_first_step
        self._functions: dict[Hashable, Function] = {}
        self._leader: Function | None = None
        self._thread: int | None = None
        self._in_call = False
        self._calls = 0
        self._steps = 0
        self._taken, self._step = OpenBlock(), OpenBlock()
        self._evaluation, self._forward = OpenBlock(), OpenBlock()
        self._latest_output: Callable[[], Any] | None = None

    def function_for(self, compiled: Any) -> Function | None:
        """What is known of a newly compiled function. None if its calls are not to be watched."""
        # A function that is made while another is traced is part of that one.
        if not self._is_top_level():
            return None
        key = _identity(compiled.__wrapped__)
        if key not in self._functions:
            if len(self._functions) >= _MAX_FUNCTIONS:
                return None
            self._functions[key] = Function(self._trees, _is_the_scripts(compiled))
        return self._functions[key]

    @guarded
    def begin_call(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """True if the call is watched, and `end_call` or `abandon_call` must follow."""
        function.is_awaited = False
        if self._in_call or not self._is_top_level() or not self._is_my_thread():
            return False
        self._count(function)
        if function.calls <= 2:
            function.study_inputs(args, kwargs)
            if self._leader is not None:
                function.compare(self._leader)
        if function is not self._leader and function.calls > 1 and self._should_lead(function):
            self._elect(function)
        self._calls += 1
        function.first_call = function.first_call or self._calls
        function.latest_call = self._calls
        self._mark(function, args, kwargs)
        self._in_call = True
        return True

    def is_step(self, function: Function) -> bool:
        return function is self._leader

    def abandon_call(self) -> None:
        self._in_call = False
        self._forward.leave()
        self._evaluation.leave()

    @guarded
    def end_call(self, function: Function, result: Any) -> None:
        self._in_call = False
        self._forward.leave()
        if function is self._leader:
            self._steps += 1
            self._step.leave()
            self._step.enter(self._job.step())
        elif function.is_in_every_step:
            self._evaluation.leave()
        if function.calls == 1:
            function.study_outputs(result)
        output = function.one_output(result)
        if hasattr(output, "is_ready"):
            is_small = math.prod(output.shape) <= _SMALL_ELEMENTS
            self._latest_output = (lambda: output) if is_small else weakref.ref(output)

    def _is_busy(self) -> bool:
        latest = self._latest_output
        try:
            output = latest and latest()
            return output is not None and not output.is_deleted() and not output.is_ready()
        except Exception:
            return False

    def _is_my_thread(self) -> bool:
        thread = threading.get_ident()
        if thread == self._thread:
            return True
        is_leading = self._leader is not None and self._leader.trains
        if self._thread is None or (thread == threading.main_thread().ident and not is_leading):
            self._thread = thread
        return thread == self._thread

    def _count(self, function: Function) -> None:
        function.calls += 1
        if function.latest_step != self._steps:
            function.is_in_every_step = function.latest_step == self._steps - 1
            function.latest_step = self._steps
            function.calls_in_step = 0
            function.first_call_in_step = monotonic()
        function.calls_in_step += 1

    def _should_lead(self, function: Function) -> bool:
        leader = self._leader
        has_persisted = function.calls_in_step >= _PATIENCE_CALLS or (
            function.calls_in_step > 1
            and monotonic() - function.first_call_in_step > _PATIENCE_SECONDS
        )
        if leader is not None and leader.trains:
            return function.trains and (
                function.state_elements >= 2 * leader.state_elements
                or (has_persisted and 10 * function.state_elements >= leader.state_elements)
            )
        if leader is not None:
            return function.trains or has_persisted or function.elements >= 2 * leader.elements
        others = [each for each in list(self._functions.values()) if each is not function]
        lately = max(function.first_call, min(function.latest_call, self._calls - _RECENT_CALLS))
        if any(other.latest_call > lately and other.weight > function.weight for other in others):
            return False
        # While a function has yet to be called, this may be the evaluation before training.
        return function.trains or has_persisted or not any(other.is_awaited for other in others)

    def _elect(self, function: Function) -> None:
        is_first, self._leader = self._leader is None, function
        self._evaluation.leave()
        for each in list(self._functions.values()):
            each.compare(function)
        if not is_first:
            return
        self._taken.enter(self._job.take_over("step", "evaluation", "work"))
        self._job.watch_device(self._is_busy)
        # Only its second call shows that a function's first call was a step.
        with self._job.step(function.calls - 1):
            self._steps += 1
        for each in list(self._functions.values()):
            if each.latest_call > function.latest_call:
                each.latest_step = self._steps
        self._on_first_step()
        self._step.enter(self._job.step())

    def _mark(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leader = self._leader
        if leader is not None and self._is_evaluation(function, leader):
            # The script waits for it after the call, so it lasts until training goes on.
            self._evaluation.enter(self._job.evaluation())
        elif function is leader or function.takes_parameters:
            self._evaluation.leave()
            if work := function.work(args, kwargs):
                self._job.add_work(work)
            self._modes.check()
        elif function.calls_in_step > _MAX_HELPER_CALLS and not self._evaluation:
            return
        self._forward.enter(self._job.forward())

    def _is_evaluation(self, function: Function, leader: Function) -> bool:
        """A pass that comes in every step and returns more than metrics is part of training."""
        return (
            leader.trains
            and function.takes_parameters
            and (function.only_passes_state or not function.trains)
            and (function.returns_scalars or not function.is_in_every_step)
        )


def _identity(function: Any) -> Hashable:
    """A key that is the same for every closure, partial or gradient of one piece of code."""
    parts: list[object] = []
    while function is not None and len(parts) < 16:
        if isinstance(function, partial):
            parts.append(partial)
            function = function.func
        else:
            code = getattr(function, "__code__", None)
            name = getattr(function, "__qualname__", None)
            parts.append((code, code.co_filename, name) if code else type(function))
            function = getattr(function, "__wrapped__", None)
    return tuple(parts)


def _is_the_scripts(compiled: Any) -> bool:
    """Libraries compile functions that a script never calls."""
    name = getattr(compiled, "__module__", None) or "__main__"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or (file.startswith(sys.path[0]) and "-packages" not in file)
