"""Wraps PyTorch's modules, optimizers, loaders, saves and compiler, and tells the loop of each."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import dataloader

# The only public way into a worker is `worker_init_fn`. That is the script's own, and setting it
# would show on the script's loader and in a pickle of it.
from torch.utils.data._utils import worker  # noqa: PLC2701, RUF100

from trimtab import Job
from trimtab.integrations import register
from trimtab.integrations._wrapping import OpenBlock
from trimtab.integrations.pytorch import debug_modes
from trimtab.integrations.pytorch.dynamo import (
    Args,
    Kwargs,
    around,
    bookkeeping,
    hook,
    is_dynamo_tracing,
    transparent,
    uncompiled,
)
from trimtab.integrations.pytorch.loop import Loop
from trimtab.probe.collections import on_collection

_loop: Loop


def install(job: Job) -> None:
    global _loop
    loop = _loop = Loop(job)
    uncompiled(on_collection)
    _wrap_module_call(loop)
    hook("backward", loop.begin_backward, loop.end_backward, torch.autograd)
    _wrap_optimizers(loop)
    _wrap_loaders(loop)
    watch_saves("save", torch, torch.serialization)
    register("torch._dynamo", _watch_compilations)
    debug_modes.watch_anomaly_detection(job, lambda: loop.is_compiling)
    debug_modes.watch_profiler(job)


def watch_saves(name: str, *owners: Any) -> None:
    """Wrap a function that saves a checkpoint. A save also ends an evaluation."""
    hook(name, _loop.begin_save, _loop.end_busy, *owners)


def is_in_a_pass() -> bool:
    return _loop.in_pass


def make_way_for_step() -> None:
    _loop.make_way_for_step()


def _wrap_module_call(loop: Loop) -> None:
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


def _wrap_optimizers(loop: Loop) -> None:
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
    hook("step", loop.begin_scaler, loop.end_optimizer, scaler)
    if any(hasattr(each.step, "hooked") for each in _subclasses(base)):
        _hook_existing_optimizers(loop)


def _hook_existing_optimizers(loop: Loop) -> None:
    """A scheduler may hold the `step` of an optimizer made before us, so only a hook sees it."""

    def after_step(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        if begun := loop.begin_optimizer((optimizer,), {}):
            loop.end_optimizer(begun, None)

    loop.note_optimizer()
    register_hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    register_hook(torch._disable_dynamo(after_step))


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _wrap_loaders(loop: Loop) -> None:
    hook("__iter__", loop.begin_iteration, loop.end_iteration, dataloader.DataLoader)
    hook("__next__", loop.begin_batch, loop.end_batch, dataloader._BaseDataLoaderIter)
    with_workers = dataloader._MultiProcessingDataLoaderIter
    hook("_shutdown_workers", loop.begin_shutdown, loop.end_busy, with_workers)
    # A spawned worker finds this function by its name, after importing PyTorch for itself.
    hook("_worker_loop", loop.begin_worker, None, worker)


def _watch_compilations(job: Job) -> None:
    handler = getattr(sys.modules["torch._dynamo"], "callback_handler", None)
    if handler is None:
        return
    block = OpenBlock()

    @bookkeeping
    def started(*details: object) -> None:
        _loop.is_compiling = True
        block.enter(job.compilation())

    @bookkeeping
    def ended(*details: object) -> None:
        _loop.is_compiling = False
        block.leave()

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
