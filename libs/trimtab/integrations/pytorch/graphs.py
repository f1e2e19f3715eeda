"""CUDA graphs. A replay runs none of the Python that shows a pass or a step, so it is marked here.

A graph that holds an optimizer's step is a whole training step, and any other is a pass.
"""

import sys
from typing import Any

import torch

from trimtab import Job
from trimtab.integrations.pytorch.dynamo import FAILED, Args, Kwargs, arguments, bookkeeping, hook
from trimtab.integrations.pytorch.hooks import is_in_a_pass, make_way_for_step
from trimtab.integrations.pytorch.tracking import Notes
from trimtab.probe.cuda import graphs_in_capture


def install(job: Job) -> None:
    graphs = _Graphs(job)
    hook("capture_begin", graphs.begin_capture, graphs.check_capture, torch.cuda.CUDAGraph)
    hook("capture_end", arguments, graphs.end_capture, torch.cuda.CUDAGraph)
    hook("replay", graphs.begin_replay, graphs.end_replay, torch.cuda.CUDAGraph)


class _Graphs:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_a_step: Notes[bool] = Notes()
        self._optimizer_hooks: dict[int, Any] = {}

    @bookkeeping
    def begin_capture(self, args: Args, kwargs: Kwargs) -> Args | None:
        graph = args[0]
        if id(graph) in graphs_in_capture:
            return None

        @bookkeeping
        def after_step(optimizer: Any, args: Args, kwargs: Kwargs) -> None:
            self._is_a_step.put(graph, True)

        self._is_a_step.put(graph, False)
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
        self._optimizer_hooks[id(graph)] = register(after_step)
        graphs_in_capture.add(id(graph))
        return args

    @bookkeeping
    def check_capture(self, args: Args, result: Any) -> None:
        if result is FAILED:
            self.end_capture(args, result)

    @bookkeeping
    def end_capture(self, args: Args, result: Any) -> None:
        graphs_in_capture.discard(id(args[0]))
        if optimizer_hook := self._optimizer_hooks.pop(id(args[0]), None):
            optimizer_hook.remove()

    @bookkeeping
    def begin_replay(self, args: Args, kwargs: Kwargs) -> list[Any]:
        blocks: list[Any] = [self._job.forward()]
        if is_in_a_pass():
            # It has counted as activity. torch.compile and make_graphed_callables replay within
            # the backward pass too, which must not turn into a forward one.
            return []
        if self._is_a_step.get(args[0]):
            make_way_for_step()
            blocks.insert(0, self._job.step())
        for block in blocks:
            block.__enter__()
        return blocks

    @bookkeeping
    def end_replay(self, blocks: list[Any], result: Any) -> None:
        for block in reversed(blocks):
            block.__exit__(None, None, None)
