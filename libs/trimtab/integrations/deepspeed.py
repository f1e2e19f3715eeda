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
from trimtab.integrations._wrapping import OpenBlock, enclose, intercept

# Another engine takes the lead after this many steps without one by the leader.
_PATIENCE_STEPS = 16


def install(job: Job) -> None:
    engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
    marks = _EngineMarks(job)
    enclose(engine, ("backward",), job.backward)
    enclose(engine, ("step", "_take_model_step"), job.optimizer)
    enclose(engine, ("save_checkpoint", "save_16bit_model"), job.checkpoint)
    intercept(engine, "__init__", marks.on_init)
    intercept(engine, "forward", marks.on_forward)
    intercept(engine, "step", marks.on_step)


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

    def on_init(self, original: Any, /, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._wrap_pipeline()
        # Some versions step the optimizer once to allocate its state.
        with self._job.take_over("step"):
            original(engine, *args, **kwargs)
        # An engine with no optimizer only infers, and its batches stay the steps.
        if _trains(engine):
            self._taken.enter(self._job.take_over("step"))

    def on_forward(self, original: Any, /, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._step and self._torch.is_grad_enabled():
            self._begin(engine)
        return original(engine, *args, **kwargs)

    def on_step(self, original: Any, /, engine: Any, *args: Any, **kwargs: Any) -> Any:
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

    def _wrap_pipeline(self) -> None:
        """The pipeline engine's module imports the base engine's, so `install` comes too early."""
        pipeline = getattr(sys.modules.get("deepspeed.runtime.pipe.engine"), "PipelineEngine", None)
        if pipeline is not None and not self._has_wrapped_pipeline:
            self._has_wrapped_pipeline = True
            intercept(pipeline, "train_batch", self.on_step)
            intercept(pipeline, "eval_batch", self._on_eval_batch)

    def _on_eval_batch(self, original: Any, /, engine: Any, *args: Any, **kwargs: Any) -> Any:
        with self._job.evaluation() if self._taken else self._job.step():
            return original(engine, *args, **kwargs)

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
