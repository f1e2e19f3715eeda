"""JAX: steps, evaluation and work in loops that have no marks, compilation, and debug modes.

JAX has no hook for a call of a compiled function, so `jax.jit` and `jax.pmap` return a proxy. The
step function is the one that is called again and again and takes back the most of its own outputs.
Where none takes any back, as in inference, it is the one with the largest inputs.
"""

import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter
from time import monotonic
from types import MethodType
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded, register
from trimtab.integrations._marking import Block, OpenBlock, enclose, replace

# What these compile are operations, such as `jnp.where`, and never a script's step.
_OPERATION_LIBRARIES = frozenset({"jax", "jaxlib", "optax", "chex", "orbax"})
_COMPILATION_EVENTS = "/jax/core/compile/"
# Each mode, with the modules whose frames are its cost.
_DEBUG_MODES = {
    "jax_debug_nans": ("jax._src.api", "jax._src.dispatch"),
    "jax_debug_infs": ("jax._src.api", "jax._src.dispatch"),
    "jax_disable_jit": ("jax",),
}
# For each module: its classes that save, if any, and their methods or else its functions.
_SAVES = {
    "orbax.checkpoint": (
        ("CheckpointManager", "Checkpointer", "AsyncCheckpointer"),
        ("save", "wait_until_finished"),
    ),
    "flax.training.checkpoints": ((), ("save_checkpoint", "save_checkpoint_multiprocess")),
    "equinox": ((), ("tree_serialise_leaves",)),
}

_MAX_FUNCTIONS = 1000
_MAX_BATCH_LEAVES = 32
# A carried state with fewer elements than this is a counter or a running sum.
_MIN_STATE_ELEMENTS = 32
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

_Shape = tuple[int, ...]


def install(job: Job) -> None:
    jax = sys.modules["jax"]
    _watch_compilation(job, jax.monitoring)
    modes = _DebugModes(job, jax.config)
    # One that is in `sys.modules` now is importing JAX, and is only half made.
    importing = [name for name in _SAVES if name in sys.modules]
    _register_saves([name for name in _SAVES if name not in importing])
    is_top_level = getattr(sys.modules.get("jax._src.core"), "trace_state_clean", None)
    if is_top_level is not None:
        loop = _Loop(job, jax.tree_util, is_top_level, modes, partial(_register_saves, importing))
        replace(jax, "jit", partial(_returning_proxies, loop))
        replace(jax, "pmap", partial(_returning_proxies, loop))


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


class _DebugModes:
    """`config.update` gives the script's line. Variables and `with` blocks are seen at a step."""

    def __init__(self, job: Job, config: Any) -> None:
        self._job = job
        self._config = config
        self._read = attrgetter(*_DEBUG_MODES)
        self._values = (False,) * len(_DEBUG_MODES)
        replace(config, "update", self._wrap_update)

    def _wrap_update(self, original: Any) -> Callable[..., Any]:
        def update(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.check()
            return result

        return update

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


def _returning_proxies(loop: "_Loop", original: Any) -> Callable[..., Any]:
    def transform(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if caller.partition(".")[0] in _OPERATION_LIBRARIES:
            return result
        if args or "fun" in kwargs:
            return loop.proxy(result) or result

        def decorate(fun: Any) -> Any:
            compiled = result(fun)
            return loop.proxy(compiled) or compiled

        return decorate

    return transform


class _Proxy:
    """Stands for a compiled function, and shares its attributes."""

    __slots__ = ("__dict__", "__weakref__", "_trimtab")
    _trimtab: "tuple[Any, _Function, _Loop]"

    def __init__(self, compiled: Any, function: "_Function", loop: "_Loop") -> None:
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


@dataclass
class _Argument:
    """What a function's first two calls showed of one of its arguments."""

    place: int | str
    # One for each leaf, and empty for a scalar or what is no array.
    leaf_shapes: list[_Shape]
    shapes: Counter[_Shape]
    # Its leaves are few, and all have the same length.
    is_batch_shaped: bool
    is_floating: bool
    # Those of its shapes that the function returns, if that is most of them.
    returned: Counter[_Shape] = field(default_factory=Counter)
    # Until the second call, these two are assumed.
    is_carried: bool = True
    changes: bool = True

    @property
    def is_state(self) -> bool:
        """Parameters come back updated or as gradients. A batch may also come back, transformed."""
        return bool(self.returned) and (self.is_carried or not self.is_batch_shaped)


class _Function:
    """All compiled functions that have the same code, since some scripts compile in every step."""

    def __init__(self, trees: Any, is_awaited: bool) -> None:
        self._trees = trees
        # The script has made it, and has yet to call it.
        self.is_awaited = is_awaited
        self.calls = 0
        self.arguments: list[_Argument] = []
        self.elements = 0
        self.state_elements = 0
        self.returns_scalars = False
        # The loop's count of calls at this function's first and latest.
        self.first_call = self.latest_call = 0
        # The step of its latest call, how often and since when it has been called in that step.
        self.latest_step = -2
        self.calls_in_step = 0
        self.first_call_in_step = 0.0
        self.is_in_every_step = False
        # These three depend on the step function, and `compare` sets them.
        self.takes_parameters = self.only_passes_state = False
        # Each argument's place, and which of its leaves count where not all do.
        self._batch: list[tuple[int | str, list[int] | None]] = []
        self._output_path: list[Callable[[Any], Any]] | None = None
        # Weak references to the first call's leaves, until the second call.
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    @property
    def trains(self) -> bool:
        return self.state_elements >= _MIN_STATE_ELEMENTS

    @property
    def weight(self) -> tuple[bool, int]:
        return (True, self.state_elements) if self.trains else (False, self.elements)

    def study_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs, outputs = _living(self._inputs), _living(self._outputs)
        earlier = {argument.place: argument for argument in self.arguments}
        self.arguments, self._inputs, self._outputs = [], [], []
        values: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, value in values:
            leaves = self._arrays(value)
            leaf_shapes = [tuple(getattr(x, "shape", ())) for x in self._trees.tree_leaves(value)]
            shapes = Counter(filter(None, leaf_shapes))
            if not shapes:
                continue
            is_batch_shaped = len(leaves) <= _MAX_BATCH_LEAVES and len({s[0] for s in shapes}) == 1
            is_floating = any("float" in str(dtype) for dtype in {leaf.dtype for leaf in leaves})
            argument = _Argument(place, leaf_shapes, shapes, is_batch_shaped, is_floating)
            if first := earlier.get(place):
                argument.returned = first.returned
                argument.is_carried = any(id(leaf) in outputs for leaf in leaves)
                argument.changes = any(id(leaf) not in inputs for leaf in leaves)
            else:
                self._inputs += _references(leaves)
            self.arguments.append(argument)
        self._add_up()

    def study_outputs(self, result: Any) -> None:
        leaves = self._arrays(result)
        self._outputs = _references(leaves)
        unmatched = Counter(tuple(leaf.shape) for leaf in leaves if leaf.shape)
        self.returns_scalars = not unmatched
        for argument in self.arguments:
            returned = argument.shapes & unmatched
            if argument.is_floating and 2 * returned.total() > argument.shapes.total():
                argument.returned = returned
                unmatched -= returned
        self._add_up()
        self._output_path = self._path_to_smallest(result)

    def compare(self, leader: "_Function") -> None:
        """Tell the batch from the parameters, whose shapes are those of the leader's state."""
        state = {shape for each in leader.arguments if each.is_state for shape in each.returned}
        holders = [
            each
            for each in self.arguments
            if 2 * sum(each.shapes[shape] for shape in state) > each.shapes.total()
            # The leader's batch may have the very shape of a parameter.
            and (each.is_state or self is not leader or not each.is_batch_shaped)
        ]
        batches = [
            each
            for each in self.arguments
            if each.is_batch_shaped and not each.is_state and each not in holders
        ]
        # A benchmark passes the same batch each time, and it comes after the parameters.
        batches = [each for each in batches if each.changes] or batches[-2 if self.trains else -1 :]
        self._batch = [(each.place, None) for each in batches]
        if not batches:
            # Equinox, for one, packs the parameters and the batch into a single argument.
            for each in holders:
                rest = [
                    i for i, shape in enumerate(each.leaf_shapes) if shape and shape not in state
                ]
                self._batch += [(each.place, rest)] if rest else []
        self.takes_parameters = bool(holders)
        # Under Flax NNX, every function returns the model that it was given.
        self.only_passes_state = (
            bool(self._batch)
            and 2 * self.state_elements < leader.state_elements
            and all(each.returned.keys() <= state for each in self.arguments if each.is_state)
        )

    def work(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        total = 0
        for place, chosen in self._batch:
            if isinstance(place, str):
                value = kwargs.get(place)
            else:
                value = args[place] if place < len(args) else None
            leaves = self._trees.tree_leaves(value)
            if chosen is not None:
                leaves = [leaves[index] for index in chosen if index < len(leaves)]
            for leaf in leaves:
                total += math.prod(getattr(leaf, "shape", (0,)))
        return total

    def one_output(self, result: Any) -> Any:
        if self._output_path is not None:
            with suppress(LookupError, AttributeError, TypeError):
                output = result
                for follow in self._output_path:
                    output = follow(output)
                return output
        return next(reversed(self._trees.tree_leaves(result)), None)

    def _add_up(self) -> None:
        self.elements = sum(_elements(each.shapes) for each in self.arguments)
        self.state_elements = sum(
            _elements(each.returned) for each in self.arguments if each.is_state
        )

    def _arrays(self, tree: Any) -> list[Any]:
        leaves = self._trees.tree_leaves(tree)
        return [leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]

    def _path_to_smallest(self, result: Any) -> list[Callable[[Any], Any]] | None:
        """Following a path costs far less than flattening a large tree after every call."""
        found = [
            (math.prod(leaf.shape), path)
            for path, leaf in self._trees.tree_flatten_with_path(result)[0]
            if hasattr(leaf, "is_ready")
            and not any(isinstance(key, self._trees.FlattenedIndexKey) for key in path)
        ]
        if not found:
            return None
        # The last of the smallest is usually the loss, and the first a counter.
        _, path = min(reversed(found), key=itemgetter(0))
        return [
            attrgetter(key.name)
            if hasattr(key, "name")
            else itemgetter(key.idx if hasattr(key, "idx") else getattr(key, "key", key))
            for key in path
        ]


class _Loop:
    """Finds the step function among the outermost compiled calls of one thread, and marks them.

    A step lasts from the end of one call of the step function to the end of the next. A call only
    queues the work, and the script waits for it somewhere in between.
    """

    def __init__(
        self,
        job: Job,
        trees: Any,
        is_top_level: Callable[[], bool],
        modes: _DebugModes,
        on_first_step: Callable[[], None],
    ) -> None:
        self._job = job
        self._trees = trees
        self._is_top_level = is_top_level
        self._modes = modes
        self._on_first_step = on_first_step
        self._functions: dict[Hashable, _Function] = {}
        self._leader: _Function | None = None
        self._thread: int | None = None
        self._in_call = False
        self._calls = 0
        self._steps = 0
        self._taken, self._step = OpenBlock(), OpenBlock()
        self._evaluation, self._forward = OpenBlock(), OpenBlock()
        self._latest_output: Callable[[], Any] | None = None

    @guarded
    def proxy(self, compiled: Any) -> _Proxy | None:
        # A function that is made while another is traced is part of that one.
        if not self._is_top_level():
            return None
        key = _identity(compiled.__wrapped__)
        if key not in self._functions:
            if len(self._functions) >= _MAX_FUNCTIONS:
                return None
            self._functions[key] = _Function(self._trees, _is_the_scripts(compiled))
        return _Proxy(compiled, self._functions[key], self)

    @guarded
    def begin_call(
        self, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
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

    def abandon_call(self) -> None:
        self._in_call = False
        self._forward.leave()
        self._evaluation.leave()

    @guarded
    def end_call(self, function: _Function, result: Any) -> None:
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

    def _count(self, function: _Function) -> None:
        function.calls += 1
        if function.latest_step != self._steps:
            function.is_in_every_step = function.latest_step == self._steps - 1
            function.latest_step = self._steps
            function.calls_in_step = 0
            function.first_call_in_step = monotonic()
        function.calls_in_step += 1

    def _should_lead(self, function: _Function) -> bool:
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

    def _elect(self, function: _Function) -> None:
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

    def _mark(self, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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

    def _is_evaluation(self, function: _Function, leader: _Function) -> bool:
        """A pass that comes in every step and returns more than metrics is part of training."""
        return (
            leader.trains
            and function.takes_parameters
            and (function.only_passes_state or not function.trains)
            and (function.returns_scalars or not function.is_in_every_step)
        )


def _identity(function: Any) -> Hashable:
    """The same for every closure, partial or gradient of one piece of code."""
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


def _elements(shapes: Counter[_Shape]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


def _references(leaves: list[Any]) -> list[Any]:
    references = []
    for leaf in leaves:
        with suppress(TypeError):
            references.append(weakref.ref(leaf))
    return references


def _living(references: list[Any]) -> set[int]:
    return {id(leaf) for reference in references if (leaf := reference()) is not None}
