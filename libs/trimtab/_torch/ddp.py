"""DDP's gradient exchange, which runs in C++ and shows only to a communication hook.

DDP takes one hook in its life. Ours is registered at the first forward pass if there is none. It
repeats DDP's own arithmetic to the last bit, and gives way to a hook that comes later.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.compiler import is_compiling
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from trimtab._torch.collectives import begin, no_nested_spans
from trimtab._torch.wrapping import bookkeeping, uncompiled, wrapper

# Takes its state and a bucket of gradients, and returns a future of the reduced bucket.
_Hook = Callable[[Any, Any], Any]
_SPAN_NAME = "ddp_all_reduce"


class _Exchange:
    def __init__(self, ddp: Any) -> None:
        self.group = ddp.process_group
        self.parameters = list(ddp.parameters()) if ddp.gradient_as_bucket_view else []
        # Where each of those had its gradient when the backward pass began.
        self.gradient_addresses: dict[int, int] = {}
        self.is_ours = False
        # Under `join(divide_by_initial_world_size=False)`, the count of the ranks still training.
        self.counting_ranks: Any = None
        self.hook: _Hook = _Exchange._average
        self.state: Any = self

    def _average(self, bucket: Any) -> Any:
        ranks = self.group.size()
        if self.counting_ranks is not None:
            self.counting_ranks.wait()
            ranks = int(self.counting_ranks.result()[0].item())
        gradients = bucket.buffer()
        # DDP divides a gradient that was in the bucket already, and multiplies one that it copies
        # in. The two differ in the last bit, unless `ranks` is a power of two.
        if gradients.is_sparse:
            gradients.div_(ranks)
        elif self.gradient_addresses:
            for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if self.gradient_addresses.get(id(parameter)) == view.data_ptr():
                    view.div_(ranks)
                else:
                    view.mul_(1 / ranks)
        else:
            gradients.mul_(1 / ranks)
        return self.group.allreduce([gradients]).get_future().then(lambda done: done.value()[0])


_exchanges: "weakref.WeakKeyDictionary[Any, _Exchange]" = weakref.WeakKeyDictionary()


def install() -> None:
    if dist.is_available():
        _wrap_forward()
        _wrap_register_comm_hook()
        _wrap_join()


@bookkeeping
def before_backward() -> None:
    for exchange in _exchanges.values():
        if exchange.is_ours and (exchange.counting_ranks or exchange.group.size().bit_count() > 1):
            exchange.gradient_addresses = {
                id(parameter): gradient.data_ptr()
                for parameter in exchange.parameters
                if (gradient := parameter.grad) is not None and not gradient.is_sparse
            }


def _wrap_forward() -> None:
    original = DistributedDataParallel.forward

    @functools.wraps(original)
    @wrapper
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            _ensure_hook(self)
        return original(self, *args, **kwargs)

    DistributedDataParallel.forward = forward


def _wrap_register_comm_hook() -> None:
    original = DistributedDataParallel.register_comm_hook

    @functools.wraps(original)
    def register_comm_hook(self: Any, state: Any, hook: _Hook) -> None:
        exchange = _exchanges.get(self)
        if exchange is not None and exchange.is_ours:
            self._check_comm_hook(hook)
            exchange.hook, exchange.state, exchange.is_ours = hook, state, False
        elif _reduces_in_python(self) or not callable(hook):
            original(self, state, hook)
        else:
            group = self.process_group

            @functools.wraps(hook)
            def timed(state: Any, bucket: Any) -> Any:
                return _timed(hook, state, bucket, group)

            original(self, state, timed)

    DistributedDataParallel.register_comm_hook = register_comm_hook


def _wrap_join() -> None:
    original = Join.notify_join_context

    @functools.wraps(original)
    @wrapper
    def notify_join_context(joinable: Any) -> Any:
        work = original(joinable)
        if not is_compiling():
            _note_counting(joinable, work)
        return work

    Join.notify_join_context = staticmethod(notify_join_context)


@bookkeeping
def _ensure_hook(ddp: Any) -> None:
    if ddp in _exchanges:
        return
    exchange = _exchanges[ddp] = _Exchange(ddp)
    if hasattr(ddp, "reducer") and not _reduces_in_python(ddp):
        with suppress(RuntimeError):  # It has a hook already.
            dist._register_comm_hook(ddp.reducer, exchange, _run_exchange)
            exchange.is_ours = True


@bookkeeping
def _note_counting(joinable: Any, work: Any) -> None:
    if exchange := _exchanges.get(joinable):
        is_counting = work is not None and not joinable._divide_by_initial_world_size
        exchange.counting_ranks = work if is_counting else None


def _reduces_in_python(ddp: Any) -> bool:
    return bool(getattr(ddp, "_use_python_reducer", False))


@uncompiled
def _run_exchange(exchange: _Exchange, bucket: Any) -> Any:
    return _timed(exchange.hook, exchange.state, bucket, exchange.group)


@uncompiled
def _timed(hook: _Hook, state: Any, bucket: Any, group: Any) -> Any:
    span = begin(_SPAN_NAME, (bucket.buffer(), group))
    with no_nested_spans():
        future = hook(state, bucket)
    if span is not None:
        future.add_done_callback(span.__exit__)
    return future
