"""Steps, forward and backward passes, data loading and `torch.save`.

A step begins with the first forward pass that records gradients, and ends when the leading
optimizer steps. So gradient accumulation and several optimizers make one step each time round.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trimtab._job import Job, current_job
from trimtab._probe import recorder as spans
from trimtab._probe.recorder import OFF, Checkpoint, Step
from trimtab._torch import ddp
from trimtab._torch.wrapping import as_builtin, bookkeeping, training_job, uncompiled, wrapper

# An optimizer takes the lead once it has stepped this often without the leader doing so.
_STEPS_TO_TAKE_THE_LEAD = 3


class _State:
    """For the process and not for a thread: autograd and DataParallel use threads of their own."""

    def __init__(self) -> None:
        self.in_pass = self.saw_forward = False
        self.step: Step | None = None
        self.leader: Callable[[], object] = lambda: None
        self.steps_since_leader: dict[int, int] = {}


_state = _State()


def install() -> None:
    _wrap_module_call()
    _wrap_backward()
    _wrap_data_loader()
    _wrap_save()
    # An optimizer's step breaks the graph anyway, so this hook may run outside it. The private
    # spelling of `torch.compiler.disable` does not import the compiler until it is called.
    register_optimizer_step_post_hook(torch._disable_dynamo(_end_step))


def _wrap_module_call() -> None:
    # Not a global forward hook, which slows every layer and makes torch.compile warn; nor a hook
    # on the model, which would be pickled and scripted with it.
    original = torch.nn.Module.__call__

    @functools.wraps(original)
    @wrapper
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _state.in_pass:
            return original(self, *args, **kwargs)
        span = _begin_pass(spans.FORWARD, self)
        try:
            return original(self, *args, **kwargs)
        finally:
            _end_pass(span)

    torch.nn.Module.__call__ = call


def _wrap_backward() -> None:
    original = torch.autograd.backward

    @functools.wraps(original)
    @wrapper
    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _state.in_pass:
            return original(*args, **kwargs)
        ddp.before_backward()
        span = _begin_pass(spans.BACKWARD, None)
        try:
            return original(*args, **kwargs)
        finally:
            _end_pass(span)

    torch.autograd.backward = backward
    as_builtin(backward, "aten::backward")


def _wrap_data_loader() -> None:
    original = _BaseDataLoaderIter.__next__

    @functools.wraps(original)
    @wrapper
    def next_batch(self: Any) -> Any:
        job = training_job(unless_it_marks=spans.DATA_LOADER.name)
        span = job._data_loader() if job else OFF
        span.__enter__()
        batch = original(self)
        span.__exit__(None, None, None)
        return batch

    _BaseDataLoaderIter.__next__ = next_batch


def _wrap_save() -> None:
    original = torch.save

    @functools.wraps(original)
    @uncompiled
    def save(*args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor saves its storage, and that is no checkpoint.
        is_pickling = bool(args) and torch.is_storage(args[0])
        job = (
            not is_pickling
            and current_job()
            and training_job(unless_it_marks=spans.CHECKPOINT.name)
        )
        with Checkpoint(job._recorder) if job else OFF:
            return original(*args, **kwargs)

    torch.save = torch.serialization.save = save
    as_builtin(save, "aten::save")


@bookkeeping
def _begin_pass(label: spans.Label, module: Any) -> Any:
    # Losses, metrics and transforms are modules too, and have no parameters.
    if module is not None and next(module.parameters(), None) is None:
        return None
    job = training_job()
    if job is None:
        return None
    job._recorder.activity += 1
    if module is None or torch.is_grad_enabled():
        _state.saw_forward |= module is not None
        _begin_step(job)
    is_ours = job._recorder.forward_on and label.name not in job._own_kinds
    span = job._recorder.compute_span(label) if is_ours else OFF
    span.__enter__()
    _state.in_pass = True
    return span


@bookkeeping
def _end_pass(span: Any) -> None:
    if span is not None:
        _state.in_pass = False
        span.__exit__()


def _begin_step(job: Job) -> None:
    if _state.step is None and spans.STEP.name not in job._own_kinds:
        _state.step = Step(job._recorder, None)
        _state.step.__enter__()


@bookkeeping
def _end_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    job = training_job(unless_it_marks=spans.STEP.name)
    if job is None or not _is_leader(optimizer):
        return
    _begin_step(job)
    step, _state.step = _state.step, None
    if step is not None:
        step.__exit__()
    if not _state.saw_forward:
        # The forward pass is compiled out of our sight, so a step runs from the end of the last.
        _begin_step(job)
    _state.saw_forward = False


def _is_leader(optimizer: Any) -> bool:
    counts = _state.steps_since_leader
    if _state.leader() not in (None, optimizer):
        counts[id(optimizer)] = counts.get(id(optimizer), 0) + 1
        if counts[id(optimizer)] < _STEPS_TO_TAKE_THE_LEAD:
            return False
    _state.leader = weakref.ref(optimizer)
    counts.clear()
    return True
