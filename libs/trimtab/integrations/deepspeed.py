"""DeepSpeed's engines, the pipeline engine included.

Scripts call `engine.step()` for every micro-batch, ZeRO calls the real optimizer once for each
group of parameters, and an overflow calls it not at all. So a step ends when the engine's own count
of steps moves.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations._marking import OpenBlock, enclose, replace

# Another engine takes the lead after this many steps without one by the leader.
_PATIENCE_STEPS = 16


def install(job: Job) -> None:
    engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
    marks = _EngineMarks(job)
    enclose(engine, ("backward",), job.backward)
    enclose(engine, ("step", "_take_model_step"), job.optimizer)
    enclose(engine, ("save_checkpoint", "save_16bit_model"), job.checkpoint)
    replace(engine, "__init__", marks.wrap_init)
    replace(engine, "forward", marks.wrap_forward)
    replace(engine, "step", marks.wrap_step)


class _EngineMarks:
    """Where a script has several engines, as for an actor and a critic, one leads the count."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._torch = sys.modules["torch"]
        self._taken = OpenBlock()
        self._step = OpenBlock()
        self._leader: Callable[[], Any] = lambda: None
        self._steps_without_leader = 0
        self._has_wrapped_pipeline = False

    def wrap_init(self, original: Any) -> Callable[..., Any]:
        def initialize(engine: Any, *args: Any, **kwargs: Any) -> None:
            self._wrap_pipeline()
            # Some versions step the optimizer once to allocate its state.
            with self._job.take_over("step"):
                original(engine, *args, **kwargs)
            # An engine with no optimizer only infers, and its batches stay the steps.
            if _trains(engine):
                self._taken.enter(self._job.take_over("step"))

        return initialize

    def wrap_forward(self, original: Any) -> Callable[..., Any]:
        def forward(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._step and self._torch.is_grad_enabled():
                self._begin(engine)
            return original(engine, *args, **kwargs)

        return forward

    def wrap_step(self, original: Any) -> Callable[..., Any]:
        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            before = getattr(engine, "global_steps", None)
            self._begin(engine)
            try:
                result = original(engine, *args, **kwargs)
            except BaseException:
                self._step.leave()
                raise
            if getattr(engine, "global_steps", None) != before:
                self._end(engine)
            return result

        return step

    def _wrap_pipeline(self) -> None:
        """Its module imports the base engine's, so its class is missing at `install`."""
        pipeline = getattr(sys.modules.get("deepspeed.runtime.pipe.engine"), "PipelineEngine", None)
        if pipeline is not None and not self._has_wrapped_pipeline:
            self._has_wrapped_pipeline = True
            replace(pipeline, "train_batch", self.wrap_step)
            replace(pipeline, "eval_batch", self._wrap_eval_batch)

    def _wrap_eval_batch(self, original: Any) -> Callable[..., Any]:
        def eval_batch(engine: Any, *args: Any, **kwargs: Any) -> Any:
            with self._job.evaluation() if self._taken else self._job.step():
                return original(engine, *args, **kwargs)

        return eval_batch

    @guarded
    def _begin(self, engine: Any) -> None:
        if not self._step and _trains(engine):
            leader = self._leader()
            done = (engine if leader is None else leader).global_steps
            self._step.enter(self._job.step(done + 1))

    def _end(self, engine: Any) -> None:
        leader = self._leader()
        self._steps_without_leader += 1
        if leader is None or leader is engine or self._steps_without_leader > _PATIENCE_STEPS:
            self._leader = weakref.ref(engine)
            self._steps_without_leader = 0
            self._step.leave()


def _trains(engine: Any) -> bool:
    return getattr(engine, "basic_optimizer", None) is not None
