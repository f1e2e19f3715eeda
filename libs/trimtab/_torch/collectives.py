"""The collectives that a program calls through `torch.distributed`."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from trimtab._probe.recorder import Label, Span
from trimtab._shared.switches import COMMUNICATION
from trimtab._torch.wrapping import bookkeeping, training_job, wrapper

_COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "send",
)

_thread = threading.local()


def install() -> None:
    for name in _COLLECTIVES:
        if hasattr(dist, name):
            setattr(dist, name, _traced(name, getattr(dist, name)))


@contextmanager
def no_nested_spans() -> Iterator[None]:
    """The collectives that a communication hook calls are part of its own span."""
    _thread.in_hook = True
    try:
        yield
    finally:
        _thread.in_hook = False


@bookkeeping
def begin(name: str, arguments: tuple[Any, ...]) -> Span | None:
    """Start a span, labelled with the first tensor and process group among the arguments."""
    job = training_job(unless_it_marks=name)
    if job is None or getattr(_thread, "in_hook", False):
        return None
    # Ranks send and receive different numbers of times, so those would spoil a comparison.
    job._recorder.collectives += name not in ("send", "recv")
    if not job._recorder.communication_on:
        return None
    tensor = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
    group = next((each for each in arguments if isinstance(each, dist.ProcessGroup)), None)
    label = Label(COMMUNICATION, name, group=str(getattr(group, "group_name", "0")))
    if tensor is not None:
        data_type = str(tensor.dtype).removeprefix("torch.")
        label = label._replace(data_type=data_type, elements=tensor.numel())
    is_on_gpu = tensor is not None and tensor.is_cuda
    span = job._recorder.compute_span(label) if is_on_gpu else Span(job._recorder, label)
    span.__enter__()
    return span


@bookkeeping
def _end(span: Span, result: Any) -> None:
    if isinstance(result, dist.Work):
        # Not every backend has a future for every collective.
        with suppress(RuntimeError):
            result.get_future().add_done_callback(span.__exit__)
            return
    span.__exit__()


def _traced(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @wrapper
    def collective(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        span = begin(name, (*args, *kwargs.values()))
        result = original(*args, **kwargs)
        if span is not None:
            _end(span, result)
        return result

    collective.__module__ = dist.__name__  # Where pickle will find it.
    return collective
