"""PyTorch's steps, passes, loaders, evaluation, saves, compilations and debug modes.

A plain loop announces none of its structure, so `_Loop` infers it from the order of the calls:

- A step runs from the first training forward pass to the leading optimizer's step. Gradient
  accumulation and several optimizers therefore make one step each time round.
- With no optimizer, a step runs from a forward pass to the next use of the loader. With no loader
  either, it runs to the leading module's next forward pass.
- A forward pass that trains nothing begins an evaluation, unless it comes in every step, as a
  teacher's does. The evaluation lasts until training goes on or a checkpoint is saved.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from threading import get_ident
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from trimtab import Job, signals
from trimtab.integrations import register
from trimtab.integrations._dynamo import (
    FAILED,
    around,
    bookkeeping,
    is_compiling,
    is_dynamo_tracing,
    replace,
    transparent,
    uncompiled,
)
from trimtab.probe.collections import on_collection

_T = TypeVar("_T")
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

# An optimizer or a module takes the lead once it has run this often without the leader doing so.
_TURNS_TO_TAKE_THE_LEAD = 3
# A module belongs to the step once it has run in this many steps in a row before the present one.
_STEPS_TO_BE_ROUTINE = 2
# A long list of inputs is sampled, so that measuring a batch takes a bounded time.
_MAX_INPUTS = 16


class _Notes(Generic[_T]):
    """What we know of PyTorch's objects. It is kept off them, since they get pickled."""

    def __init__(self) -> None:
        # Keyed by identity, because a module may define equality and have no hash.
        self._notes: dict[int, tuple[_T, object]] = {}

    def get(self, subject: object) -> _T | None:
        entry = self._notes.get(id(subject))
        return None if entry is None else entry[0]

    def put(self, subject: object, note: _T) -> _T:
        # The callback is a C function, so dynamo meets no frame when the subject is collected.
        forget = functools.partial(self._notes.pop, id(subject))
        with suppress(TypeError):
            self._notes[id(subject)] = note, weakref.ref(subject, forget)
        return note


class _Lead:
    """Chooses the one of several optimizers or modules whose turns are counted as steps."""

    def __init__(self) -> None:
        self._leader: Callable[[], object] = lambda: None
        self._turns: dict[int, int] = {}

    def is_held_by(self, candidate: object) -> bool:
        leader = self._leader()
        if leader is not None and leader is not candidate:
            turns = self._turns[id(candidate)] = self._turns.get(id(candidate), 0) + 1
            if turns < _TURNS_TO_TAKE_THE_LEAD:
                return False
        self._leader = weakref.ref(candidate)
        self._turns.clear()
        return True


class _Model:
    """A module with parameters that the script has called."""

    def __init__(self, parameters: list[Any]) -> None:
        self.size = sum(map(_size_of_parameter, parameters))
        self.is_sharded = any(map(_is_sharded, parameters))
        # Its `training` flag when it was last trained, or None if it never was.
        self.trained_mode: bool | None = None
        # By `training` flag: the first and last step of its present streak of passive passes.
        self._streaks: dict[bool, tuple[int, int]] = {}

    def is_routine(self, mode: bool, steps: int) -> bool:
        """Note a pass that trains nothing, and say whether every step has such a pass."""
        first, last = self._streaks.get(mode, (steps, steps))
        if last < steps - 1:
            first = steps
        self._streaks[mode] = first, steps
        return steps - first >= min(steps, _STEPS_TO_BE_ROUTINE)


class _Loader:
    """What a DataLoader's batches have been used for."""

    def __init__(self, *, has_training_data: bool = False) -> None:
        self.trains = self.evaluates = False
        # Some scripts make a new loader over the same dataset for each epoch.
        self.has_training_data = has_training_data
        self.dataset: Callable[[], object] = lambda: None


class _Loop:
    """The state of the script's loop.

    There is one for the process, since autograd and DataParallel use threads of their own.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.in_pass = self.is_compiling = False
        self._thread = 0
        # The threads that are inside a loader or a save. What they call there is part of it.
        self._busy: set[int] = set()
        self._models: _Notes[_Model | bool] = _Notes()
        self._loaders: _Notes[_Loader] = _Notes()
        self._training_data: _Notes[bool] = _Notes()
        self._lead = _Lead()
        self._step: Any = None
        self._evaluation: Any = None
        self._optimizing: Any = None
        self._steps = 0
        self._has_optimizer = self._has_backward = False
        self._in_optimizer = self._awaits_backward = False
        # The models that this step has trained, each with its `training` flag.
        self._trained: dict[_Model, bool] = {}
        self._last_with_gradients: _Model | None = None
        # The loader whose batch no training pass has used yet, and the iterator that gave it.
        self._batch_source: _Loader | None = None
        self._iterator: Callable[[], object] | None = None

    # Passes

    @bookkeeping
    def begin_forward(self, module: Any, args: _Args, kwargs: _Kwargs) -> Any:
        model = self._model_of(module)
        thread = get_ident()
        if model is None or thread in self._busy or self._is_tracing():
            return None
        self._thread = thread
        self._give_way()
        self._pause_optimizer()
        has_gradients, mode = torch.is_grad_enabled(), bool(module.training)
        if not self._has_optimizer and (has_gradients or not self._has_backward):
            if self._step is not None and self._is_next_step(module):
                self._end_step()
            elif self._step is None:
                self._lead.is_held_by(module)
            self._train(model, mode, (args, kwargs))
        elif has_gradients and (mode or model.trained_mode is False or not self._steps):
            self._train(model, mode, (args, kwargs))
        else:
            if has_gradients:
                self._last_with_gradients = model
            self._run_passively(model, mode)
            if model.trained_mode is not None and not (has_gradients or self._awaits_backward):
                return self._enter_pass(self.job.inference())
        return self._enter_pass(self.job.forward())

    @bookkeeping
    def end_forward(self, block: Any) -> None:
        self.in_pass = False
        block.__exit__(None, None, None)

    @bookkeeping
    def begin_backward(self, args: _Args, kwargs: _Kwargs) -> Any:
        if self.in_pass or get_ident() in self._busy or self._is_tracing():
            return None
        self._give_way()
        self._pause_optimizer()
        self._has_backward, self._awaits_backward = True, False
        if self._has_optimizer and self._evaluation is None:
            self._begin_step()
        return self._enter_pass(self.job.backward())

    @bookkeeping
    def end_backward(self, block: Any, result: Any) -> None:
        self.end_forward(block)
        if self._in_optimizer:
            self._optimizing = _entered(self.job.optimizer())

    def _enter_pass(self, block: Any) -> Any:
        block.__enter__()
        self.in_pass = True
        return block

    def _is_tracing(self) -> bool:
        return self.is_compiling or is_compiling() or bool(torch._C._get_tracing_state())

    def _model_of(self, module: Any) -> _Model | None:
        model = self._models.get(module)
        if model is None:
            # Losses, metrics and transforms are modules too, and have no parameters.
            parameters = list(module.parameters())
            model = _Model(parameters) if parameters else False
            if not any(map(torch.nn.parameter.is_lazy, parameters)):
                self._models.put(module, model)
        return model if isinstance(model, _Model) else None

    def _train(self, model: _Model, mode: bool, inputs: tuple[_Args, _Kwargs]) -> None:
        self._end_evaluation()
        self._begin_step()
        self._trained[model] = mode
        self._awaits_backward = True
        source, self._batch_source = self._batch_source, None
        if source is not None and not source.trains:
            source.trains = True
            self._training_data.put(source.dataset(), True)
        self.job.add_work(max(_largest_tensor(each, 3) for each in inputs))
        self.job.count(signals.PARAMETERS, model.size)
        if model.is_sharded:
            self.job.count(signals.SHARDED, 1)

    def _run_passively(self, model: _Model, mode: bool) -> None:
        """Place a forward pass that trains nothing: in the step, or in an evaluation."""
        is_routine = model.is_routine(mode, self._steps)
        if self._awaits_backward:
            return
        if not self._has_optimizer and self._trained:
            self._end_step()
            is_routine = False
        if self._evaluation is not None or not self._steps:
            return
        source = self._batch_source
        has_training_batch = source is not None and source.trains
        is_switched_to_eval = model.trained_mode is True and not mode
        if is_routine and (has_training_batch or not is_switched_to_eval):
            if source is None or has_training_batch:
                self._begin_step()
            return
        if source is not None:
            source.evaluates = True
        self._begin_evaluation()

    # Steps and evaluations

    def _is_next_step(self, module: Any) -> bool:
        """Say whether a forward pass begins a step, in a loop that has no optimizer."""
        is_inside_a_batch = self._iterator is not None and self._iterator() is not None
        return not is_inside_a_batch and self._lead.is_held_by(module)

    def _begin_step(self) -> None:
        if self._step is None:
            self._step = _entered(self.job.step())

    def _end_step(self) -> None:
        step, self._step = self._step, None
        for model, mode in self._trained.items():
            model.trained_mode = mode
        self._trained.clear()
        self._awaits_backward = False
        self._steps += 1
        if self._steps == 1:
            _report_launch_blocking(self.job)
        _leave(step)

    def _drop_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.discard()
            _leave(step)

    def _begin_evaluation(self) -> None:
        if self._evaluation is None:
            if not self._trained:
                self._drop_step()
            self._evaluation = _entered(self.job.evaluation())

    def _end_evaluation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        _leave(evaluation)

    def _give_way(self) -> None:
        """Close what we hold open of a kind that a framework or the script now marks."""
        if self._step is not None and self.job.is_taken("step"):
            self._drop_step()
        if self._evaluation is not None and self.job.is_taken("evaluation"):
            self._end_evaluation()

    # Optimizers

    @bookkeeping
    def note_optimizer(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._lead = _Lead()
            self._drop_step()
            self._trained.clear()
            self._steps, self._awaits_backward = 0, False

    @bookkeeping
    def begin_optimizer(self, args: _Args, kwargs: _Kwargs) -> Any:
        """The first argument is the optimizer. One that steps inside another's step is ignored."""
        if self._in_optimizer or self._is_tracing():
            return None
        self._give_way()
        self._end_evaluation()
        self._optimizing = _entered(self.job.optimizer())
        self._in_optimizer = True
        return args[:1] or None

    @bookkeeping
    def begin_scaler(self, args: _Args, kwargs: _Kwargs) -> Any:
        """GradScaler's step stands for the optimizer's, which it skips after an overflow."""
        return self.begin_optimizer(args[1:] or (kwargs["optimizer"],), {})

    @bookkeeping
    def end_optimizer(self, begun: _Args, result: Any) -> None:
        self._in_optimizer = False
        self._pause_optimizer()
        if result is FAILED or not self._lead.is_held_by(begun[0]):
            return
        saw_forward = bool(self._trained)
        if not saw_forward and self._last_with_gradients is not None:
            # What looked like an evaluation was a model being trained in eval mode.
            self._trained[self._last_with_gradients] = False
            saw_forward = True
        self._last_with_gradients = None
        self._begin_step()
        self._end_step()
        if not saw_forward:
            # The forward pass is compiled out of our sight, so a step runs from the last one's end.
            self._begin_step()

    def _pause_optimizer(self) -> None:
        """The passes that an optimizer runs through its closure are not its own time."""
        block, self._optimizing = self._optimizing, None
        _leave(block)

    # Loaders and saves

    @bookkeeping
    def begin_iteration(self, args: _Args, kwargs: _Kwargs) -> Any:
        loader = self._loaders.get(args[0])
        if loader is None:
            dataset = args[0].dataset
            loader = _Loader(has_training_data=bool(self._training_data.get(dataset)))
            with suppress(TypeError):
                loader.dataset = weakref.ref(dataset)
            self._loaders.put(args[0], loader)
        return self._begin_loading(loader, None)

    @bookkeeping
    def end_iteration(self, begun: _Args, iterator: Any) -> None:
        block, loader, _ = begun
        self.end_busy(block, None)
        if iterator is not FAILED:
            self._loaders.put(iterator, loader)

    @bookkeeping
    def begin_batch(self, args: _Args, kwargs: _Kwargs) -> Any:
        iterator = args[0]
        loader = self._loaders.get(iterator) or self._loaders.put(iterator, _Loader())
        return self._begin_loading(loader, iterator)

    @bookkeeping
    def end_batch(self, begun: _Args, batch: Any) -> None:
        block, loader, iterator = begun
        if batch is FAILED:
            block.discard()
        self.end_busy(block, None)
        if self._is_the_loop():
            self._batch_source = None if batch is FAILED else loader
            self._iterator = None if batch is FAILED else weakref.ref(iterator)

    @bookkeeping
    def begin_shutdown(self, args: _Args, kwargs: _Kwargs) -> Any:
        if self.in_pass or get_ident() in self._busy or sys.is_finalizing():
            return None
        return self._enter_busy(self.job.loading(traced=False))

    def _begin_loading(self, loader: _Loader, iterator: Any) -> Any:
        if get_ident() in self._busy:
            return None
        if self._is_the_loop():
            self._give_way()
            if not self._has_optimizer and self._step is not None:
                self._end_step()
            if loader.trains or (loader.has_training_data and not loader.evaluates):
                self._end_evaluation()
            elif loader.evaluates:
                self._begin_evaluation()
        return self._enter_busy(self.job.loading(traced=iterator is not None)), loader, iterator

    @bookkeeping
    def begin_save(self, args: _Args, kwargs: _Kwargs) -> Any:
        # Pickling a tensor saves its storage, and that is no checkpoint.
        if args and torch.is_storage(args[0]):
            return None
        # A save in the background holds nothing up.
        if not self._is_the_loop() or get_ident() in self._busy or self._is_tracing():
            return None
        self._give_way()
        self._end_evaluation()
        return self._enter_busy(self.job.checkpoint())

    @bookkeeping
    def end_busy(self, block: Any, result: Any) -> None:
        self._busy.discard(get_ident())
        _leave(block)

    def _enter_busy(self, block: Any) -> Any:
        block.__enter__()
        self._busy.add(get_ident())
        return block

    def _is_the_loop(self) -> bool:
        return not self.in_pass and self._thread in (0, get_ident())

    @bookkeeping
    def begin_worker(self, args: _Args, kwargs: _Kwargs) -> None:
        # Nothing that a worker calls is a pass or a step.
        self.in_pass = True
        self._busy.add(get_ident())
        self.job.sample_worker()


def _entered(block: Any) -> Any:
    block.__enter__()
    return block


def _leave(block: Any) -> None:
    if block is not None:
        block.__exit__(None, None, None)


def _size_of_parameter(parameter: Any) -> int:
    if torch.nn.parameter.is_lazy(parameter):
        return 0
    # DeepSpeed's ZeRO-3 empties a parameter and keeps its size beside it.
    return int(getattr(parameter, "ds_numel", 0) or parameter.numel())


def _is_sharded(parameter: Any) -> bool:
    marks = ("_fsdp_flattened", "_is_flat_param", "ds_numel")
    return type(parameter).__name__ == "DTensor" or any(hasattr(parameter, m) for m in marks)


def _largest_tensor(value: Any, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        return int(value.numel())
    if not depth:
        return 0
    items: Iterator[Any]
    if isinstance(value, (tuple, list)):
        items = iter(value)
    elif isinstance(value, (dict, Mapping)):
        items = iter(value.values())
    else:
        return 0
    largest = 0
    for item in islice(items, _MAX_INPUTS):
        largest = max(largest, _largest_tensor(item, depth - 1))
    return largest


_loop: _Loop


def install(job: Job) -> None:
    global _loop
    loop = _loop = _Loop(job)
    uncompiled(on_collection)
    _wrap_module_call(loop)
    replace("backward", lambda f: around(f, loop.begin_backward, loop.end_backward), torch.autograd)
    _wrap_optimizers(loop)
    _wrap_loaders(loop)
    replace("save", as_checkpoint, torch, torch.serialization)
    register("torch._dynamo", _watch_compilations)
    _watch_anomaly_detection(job)
    _watch_profiler(job)


def as_checkpoint(save: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that saves a checkpoint. A save also ends an evaluation."""
    return around(save, _loop.begin_save, _loop.end_busy)


def _wrap_module_call(loop: _Loop) -> None:
    # A global forward hook would slow every layer and make torch.compile warn. A hook on the model
    # would be pickled and scripted with it.
    original = torch.nn.Module.__call__
    # Where the original only chooses between these two, a layer is spared its frame.
    names = getattr(getattr(original, "__code__", None), "co_names", ())
    only_dispatches = names == ("_compiled_call_impl", "_call_impl")

    @functools.wraps(original)
    @transparent
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_tracing():
            return original(self, *args, **kwargs)
        if loop.in_pass:
            if only_dispatches and self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs)
            return original(self, *args, **kwargs)
        block = loop.begin_forward(self, args, kwargs)
        try:
            return original(self, *args, **kwargs)
        finally:
            if block is not None:
                loop.end_forward(block)

    torch.nn.Module.__call__ = call


def _wrap_optimizers(loop: _Loop) -> None:
    # PyTorch passes a class's `step` through `profile_hook_step` when it makes the first optimizer
    # of that class. Its global step hooks would be traced into a compiled step, and break it.
    base = torch.optim.Optimizer
    add_hooks = base.profile_hook_step

    @functools.wraps(add_hooks)
    @uncompiled
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        loop.note_optimizer()
        return around(add_hooks(step), loop.begin_optimizer, loop.end_optimizer)

    base.profile_hook_step = staticmethod(profile_hook_step)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    replace("step", lambda f: around(f, loop.begin_scaler, loop.end_optimizer), scaler)
    if any(hasattr(each.step, "hooked") for each in _subclasses(base)):
        _hook_existing_optimizers(loop)


def _hook_existing_optimizers(loop: _Loop) -> None:
    """A scheduler may hold the `step` of an optimizer made before us, so only a hook sees it."""

    def after_step(optimizer: Any, args: _Args, kwargs: _Kwargs) -> None:
        if begun := loop.begin_optimizer((optimizer,), {}):
            loop.end_optimizer(begun, None)

    loop.note_optimizer()
    register_hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    register_hook(torch._disable_dynamo(after_step))


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _wrap_loaders(loop: _Loop) -> None:
    def wrap(owner: Any, name: str, begin: Any, end: Any) -> None:
        replace(name, lambda original: around(original, begin, end), owner)

    wrap(dataloader.DataLoader, "__iter__", loop.begin_iteration, loop.end_iteration)
    wrap(dataloader._BaseDataLoaderIter, "__next__", loop.begin_batch, loop.end_batch)
    with_workers = dataloader._MultiProcessingDataLoaderIter
    wrap(with_workers, "_shutdown_workers", loop.begin_shutdown, loop.end_busy)
    # A spawned worker finds this function by its name, after importing PyTorch for itself.
    wrap(worker, "_worker_loop", loop.begin_worker, None)


def _watch_compilations(job: Job) -> None:
    handler = getattr(sys.modules["torch._dynamo"], "callback_handler", None)
    if handler is None:
        return
    blocks: list[Any] = []

    @bookkeeping
    def started(*details: object) -> None:
        _loop.is_compiling = True
        blocks.append(_entered(job.compilation()))

    @bookkeeping
    def ended(*details: object) -> None:
        _loop.is_compiling = False
        while blocks:
            _leave(blocks.pop())

    clear = handler.clear

    @uncompiled
    def clear_all_but_ours() -> None:
        clear()
        listen()

    def listen() -> None:
        handler.register_start_callback(started)
        handler.register_end_callback(ended)

    listen()
    # `torch.compiler.reset()` drops every callback.
    handler.clear = clear_all_but_ours


@bookkeeping
def _always(args: _Args, kwargs: _Kwargs) -> bool:
    return True


def _watch_anomaly_detection(job: Job) -> None:
    was_on = False

    @bookkeeping
    def report(begun: bool, result: Any) -> None:
        nonlocal was_on
        is_on = bool(torch.is_anomaly_enabled())
        # The compiler turns the mode on and off while it traces.
        if is_on != was_on and not _loop.is_compiling:
            was_on = is_on
            job.debug_mode(
                "anomaly detection",
                on=is_on,
                cure="Turn it off: remove set_detect_anomaly(True) or detect_anomaly().",
                modules=("traceback", "linecache", "torch.fx.traceback"),
            )

    switches = {
        torch.autograd.set_detect_anomaly: ("__init__", "__exit__"),
        torch.autograd.detect_anomaly: ("__enter__", "__exit__"),
    }
    for owner, names in switches.items():
        for name in names:
            replace(name, lambda original: around(original, _always, report), owner)
    report(True, None)


def _watch_profiler(job: Job) -> None:
    is_reported = False

    def report(*, on: bool) -> None:
        nonlocal is_reported
        is_reported = on
        job.debug_mode(
            "torch.profiler",
            on=on,
            cure="Stop the profiler after a few steps, or give it a schedule with repeat=1.",
            modules=("torch.profiler", "torch.autograd.profiler"),
        )

    @bookkeeping
    def started(begun: bool, result: Any) -> None:
        if result is not FAILED and not _is_called_by("trimtab.probe.capture"):
            report(on=True)

    @bookkeeping
    def stopped(begun: bool, result: Any) -> None:
        if is_reported:
            report(on=False)

    # torch.profiler drives this class, and a schedule calls these only around its active steps.
    profile = torch.autograd.profiler.profile
    replace("_start_trace", lambda original: around(original, _always, started), profile)
    replace("__exit__", lambda original: around(original, _always, stopped), profile)


def _is_called_by(module: str) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def _report_launch_blocking(job: Job) -> None:
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" and torch.cuda.is_initialized():
        job.debug_mode("CUDA_LAUNCH_BLOCKING=1", cure="Unset CUDA_LAUNCH_BLOCKING.")
