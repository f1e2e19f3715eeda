"""The time for which a rank waits for its peers under torch.distributed, and its sharded saves.

FSDP calls the same collectives as a script does. DTensor calls functional collectives and waits
for them later. DDP exchanges gradients in C++, so its wait is timed from the backward pass.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from trimtab import Job
from trimtab.integrations import register
from trimtab.integrations._wrapping import OpenBlock, replace
from trimtab.integrations.pytorch.dynamo import (
    FAILED,
    Args,
    Kwargs,
    arguments,
    bookkeeping,
    hook,
    is_compiling,
    transparent,
)
from trimtab.integrations.pytorch.hooks import watch_saves
from trimtab.integrations.pytorch.tracking import Notes
from trimtab.probe.cuda import cuda_in_use
from trimtab.probe.spans import Label
from trimtab_core import switches

_COLLECTIVES = (
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "monitored_barrier",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
)
# P2POp compares its operation with `isend` and `irecv` by identity, and a script may have imported
# those before us. So they stay as they are, and the group's methods beneath them are wrapped.
_GROUP_METHODS = {"send": "isend", "recv": "irecv", "recv_anysource": "irecv"}

# The threads that are inside a collective. Those that it calls in turn are part of it.
_communicating: set[int] = set()
# The calls on a device whose handles the script has yet to wait for.
_awaited: Notes[Label] = Notes()


class _OpenCollective:
    """A collective's block, which counts as the stepping thread's even in an autograd thread.

    On the host, the span of an asynchronous call lasts until its future is done. On a device it
    covers the script's wait, which is the part that nothing hides. A callback on a CUDA future
    would make one of PyTorch's shared streams wait for the collective, and break a graph's capture.
    """

    def __init__(self, job: Job, name: str | None, values: Args) -> None:
        """With no `name`, this is a wait for the handle that is the first of `values`."""
        self._stand_in = OpenBlock()
        if torch._C._current_graph_task_id() != -1:
            self._stand_in.enter(job.as_stepping_thread())
        self._call: Label | None = None
        if job.is_tracing_communication:
            self._call = _described(name, values) if name else _awaited.get(values[0])
        if name is None:
            self._block = job.waiting(self._call and self._call._replace(device=False))
        elif call := self._call:
            self._block = job.communication(
                name,
                group=call.group,
                data_type=call.data_type,
                elements=call.elements,
                on_device=call.device,
            )
        else:
            self._block = job.communication(name)
        self._block.__enter__()
        _communicating.add(threading.get_ident())

    @bookkeeping
    def end(self, result: Any, *, has_future: bool = True) -> None:
        _communicating.discard(threading.get_ident())
        future = None
        if self._call and self._call.device:
            for each in result if type(result) is list else [result]:
                if issubclass(type(each), dist.Work):
                    _awaited.put(each, self._call)
                    self._block.discard()
        # A barrier has no tensor to tell where it runs.
        elif self._call and has_future and (self._call.data_type or not cuda_in_use()):
            future = _future_of(result)
        if future is None:
            self._close()
        else:
            self._block.detach()
            future.add_done_callback(self._close)
        self._stand_in.leave()

    @bookkeeping
    def _close(self, future: Any = None) -> None:
        self._block.__exit__(None, None, None)


def _future_of(result: Any) -> Any:
    """The coalesced collectives return a future in place of a handle."""
    if issubclass(type(result), dist.Work):
        with suppress(Exception):  # Not every backend has a future for every collective.
            return result.get_future()
    return result if issubclass(type(result), torch._C.Future) else None


def _described(name: str, values: Args) -> Label:
    """By the first tensor or else list of them, and the first group. `device` is where it runs."""
    lists = [[each] for each in values if isinstance(each, torch.Tensor)]
    lists += [list(each) for each in values if isinstance(each, (list, tuple))]
    tensors: list[Any] = []
    groups = [each for each in values if isinstance(each, dist.ProcessGroup)]
    # The object collectives take anything, even tensors, and pickle it on the host.
    for items in lists if "object" not in name else ():
        transfers = [each for each in items if isinstance(each, dist.P2POp)]
        groups += [each.group for each in transfers]
        found = [each.tensor for each in transfers] or items
        if tensors := [each for each in found if isinstance(each, torch.Tensor)]:
            break
    group = _name_of(groups[0] if groups else None)
    if not tensors:
        return Label(switches.COMMUNICATION, name, False, group)
    data_type = str(tensors[0].dtype).removeprefix("torch.")
    elements = sum(each.numel() for each in tensors)
    return Label(switches.COMMUNICATION, name, tensors[0].is_cuda, group, data_type, elements)


def _beginning(job: Job, name: str | None) -> Callable[[Args, Kwargs], _OpenCollective | None]:
    @bookkeeping
    def begin(args: Args, kwargs: Kwargs) -> _OpenCollective | None:
        if threading.get_ident() in _communicating:
            return None
        return _OpenCollective(job, name, (*args, *kwargs.values()))

    return begin


def _virtual(
    name: str, begin: Callable[[Args, Kwargs], _OpenCollective | None]
) -> Callable[[Any], Any]:
    """Wrap a C++ method that a Python subclass may override.

    pybind11 takes a wrapper for such an override and would call it without end, unless the calling
    frame has the method's name and has the object as its first argument.
    """

    def wrap(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            held = None if is_compiling() else begin((self, *args), kwargs)
            result = None
            try:
                result = original(self, *args, **kwargs)
                return result
            finally:
                if held is not None:
                    held.end(result, has_future=False)

        method.__code__ = method.__code__.replace(co_name=name)
        return functools.wraps(original)(transparent(method))

    return wrap


def install(job: Job) -> None:
    if not dist.is_available():
        return
    for name in _COLLECTIVES:
        hook(name, _beginning(job, name), _OpenCollective.end, dist.distributed_c10d, dist)
    for method, name in _GROUP_METHODS.items():
        replace(method, _virtual(method, _beginning(job, name)), dist.ProcessGroup)
    replace("wait", _virtual("wait", _beginning(job, None)), dist.distributed_c10d.Work)
    _GradientExchange(job).install()
    register("torch.distributed._functional_collectives", _wrap_functional_collectives)
    register("torch.distributed.checkpoint", _wrap_checkpoint)
    _watch_debug_level(job)


def _wrap_functional_collectives(job: Job) -> None:
    module = sys.modules["torch.distributed._functional_collectives"]
    hook("wait_tensor", _beginning(job, "wait_tensor"), _OpenCollective.end, module)
    # Dynamo looks a collective up here to put it into a graph, and may meet ours or the original.
    rewrites = getattr(module, "traceable_collective_remaps", {})
    for name in _COLLECTIVES:
        ours = getattr(dist, name, None)
        original = getattr(ours, "__wrapped__", None)
        if rewrite := rewrites.get(ours) or rewrites.get(original):
            rewrites[ours] = rewrites[original] = rewrite


def _wrap_checkpoint(job: Job) -> None:
    package = sys.modules["torch.distributed.checkpoint"]
    for name in ("save", "async_save", "save_state_dict"):
        watch_saves(name, package.state_dict_saver, package)


def _watch_debug_level(job: Job) -> None:
    @bookkeeping
    def report(args: Args, kwargs: Kwargs) -> None:
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            job.debug_mode("TORCH_DISTRIBUTED_DEBUG=DETAIL", cure="Unset TORCH_DISTRIBUTED_DEBUG.")

    hook("init_process_group", report, None, dist.distributed_c10d, dist)


class _GradientExchange:
    """Times the part of DDP's gradient exchange that the backward pass does not hide.

    The autograd engine runs its queued callbacks in order once all gradients are computed, and
    DDP waits for its buckets in one of them. Ours is queued at the root of the pass, so it runs
    first. DDP's own arithmetic and hooks are left alone.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        # The group of the DDP model whose gradients the next backward pass will exchange.
        self._group: Any = None
        self._block = OpenBlock()
        self._begin_collective = _beginning(job, "ddp_broadcast")

    def install(self) -> None:
        ddp = torch.nn.parallel.DistributedDataParallel
        # How a model is compiled depends on the file that its `forward` is in, so that stays.
        name = "_post_forward" if hasattr(ddp, "_post_forward") else "forward"
        hook(name, arguments, self._end_forward, ddp)
        hook("_distributed_broadcast_coalesced", self._begin_broadcast, _OpenCollective.end, ddp)
        hook("backward", self._begin_pass, self._end_pass, torch.autograd)

    @bookkeeping
    def _begin_broadcast(self, args: Args, kwargs: Kwargs) -> _OpenCollective | None:
        return self._begin_collective((args[0].process_group,), {})

    @bookkeeping
    def _end_forward(self, args: Args, result: Any) -> None:
        ddp = args[0]
        will_exchange = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if result is not FAILED and will_exchange and not getattr(ddp, "_use_python_reducer", 0):
            self._group = ddp.process_group

    @bookkeeping
    def _begin_pass(self, args: Args, kwargs: Kwargs) -> Any:
        group, self._group = self._group, None
        if group is None or _is_autograd_compiled():
            return None
        roots = args[0] if args else kwargs["tensors"]
        root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        node = getattr(root, "grad_fn", None)
        if node is None:
            return None
        computed = functools.partial(self._computed, group, root.is_cuda)

        @bookkeeping
        def at_root(gradients: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(computed)

        return node.register_prehook(at_root)

    @bookkeeping
    def _computed(self, group: Any, on_device: bool) -> None:
        job = self._job
        name = _name_of(group) if job.is_tracing_communication else "0"
        with job.as_stepping_thread():
            self._block.enter(job.communication("ddp_all_reduce", group=name, on_device=on_device))

    @bookkeeping
    def _end_pass(self, prehook: Any, result: Any) -> None:
        self._block.leave()
        prehook.remove()


def _name_of(group: Any) -> str:
    try:
        return str(group.group_name)
    except (AttributeError, RuntimeError):  # The default group, or one that was made by hand.
        return "0"


def _is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
