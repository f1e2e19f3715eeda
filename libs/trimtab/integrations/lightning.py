"""Lightning 2, as `lightning.pytorch` or `pytorch_lightning`.

A callback of ours would show in `trainer.callbacks`, and travel in a pickled trainer. So this
listens where the Trainer dispatches its hooks, and keeps nothing on any object of the script's.
"""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations._wrapping import Block, OpenBlock, enclose, intercept

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PASSES = frozenset({"training_step", "validation_step", "test_step", "predict_step"})
_BATCH_STARTS = frozenset(
    {"on_validation_batch_start", "on_test_batch_start", "on_predict_batch_start"}
)
_BATCH_ENDS = frozenset({"on_validation_batch_end", "on_test_batch_end", "on_predict_batch_end"})
# These run within the optimizer's closure, and a span sets them apart from the model's own work.
_CLOSURE_HOOKS = frozenset(
    {"on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"}
)
_MAX_BATCH_PARTS = 64

_installed: set[str] = set()


def install(job: Job) -> None:
    for package in _PACKAGES:
        trainer = getattr(sys.modules.get(package), "Trainer", None)
        if trainer is not None and package not in _installed:
            _installed.add(package)
            _install(job, package, trainer)


def _install(job: Job, package: str, trainer: Any) -> None:
    def find(module: str, name: str) -> Any:
        return getattr(sys.modules.get(f"{package}.{module}"), name, None)

    enclose(trainer, ("save_checkpoint",), job.checkpoint)
    call = sys.modules.get(f"{package}.trainer.call")
    hooks = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")
    if not all(hasattr(call, name) for name in hooks):
        return
    marks = _TrainerMarks(job)
    intercept(trainer, "_run_stage", marks.on_stage)
    intercept(call, "_call_callback_hooks", marks.on_callback_hooks)
    intercept(call, "_call_lightning_module_hook", marks.on_module_hook)
    intercept(call, "_call_strategy_hook", marks.on_strategy_hook)
    enclose(find("loops.evaluation_loop", "_EvaluationLoop"), ("run",), marks.evaluation)
    enclose(find("loops.prediction_loop", "_PredictionLoop"), ("run",), marks.evaluation)
    enclose(find("loops.fetchers", "_DataFetcher"), ("__iter__", "__next__"), job.loading)


class _TrainerMarks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._step = OpenBlock()
        self._global_step = 0
        self._has_trained = False
        self._batches_are_steps = False

    def evaluation(self) -> Block:
        return nullcontext() if self._batches_are_steps else self._job.evaluation()

    def on_stage(self, original: Any, /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """The stage runs in the process that does the work, also where a strategy spawns those."""
        # A callback may run another Trainer in the middle of this one's step.
        outer = self._step, self._batches_are_steps
        self._step = OpenBlock()
        self._batches_are_steps = bool(self._is_inference_job(trainer))
        with self._job.take_over("step", "evaluation", "work"):
            try:
                return original(trainer, *args, **kwargs)
            finally:
                self._step.leave()
                self._step, self._batches_are_steps = outer

    def on_callback_hooks(
        self, original: Any, /, trainer: Any, hook_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Callbacks are the first to hear that a batch starts."""
        if hook_name == "on_train_batch_start":
            self._begin_training_batch(trainer, *args)
        elif hook_name == "on_train_epoch_end":
            self._step.leave()
        elif self._batches_are_steps and hook_name in _BATCH_STARTS:
            self._begin_inference_batch(*args)
        with self._block_for(hook_name):
            return original(trainer, hook_name, *args, **kwargs)

    def on_module_hook(
        self, original: Any, /, trainer: Any, hook_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        """The LightningModule is the last to hear that a batch has ended."""
        with self._block_for(hook_name):
            result = original(trainer, hook_name, *args, **kwargs)
        if hook_name == "on_train_batch_end":
            self._end_training_batch(trainer)
        elif self._batches_are_steps and hook_name in _BATCH_ENDS:
            self._step.leave()
        return result

    def on_strategy_hook(
        self, original: Any, /, trainer: Any, hook_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if hook_name not in _PASSES:
            return original(trainer, hook_name, *args, **kwargs)
        with self._job.forward():
            return original(trainer, hook_name, *args, **kwargs)

    def _block_for(self, hook_name: str) -> Block:
        if hook_name == "configure_gradient_clipping":
            return self._job.optimizer()
        return self._job.span(hook_name) if hook_name in _CLOSURE_HOOKS else nullcontext()

    @guarded
    def _is_inference_job(self, trainer: Any) -> bool:
        self._has_trained |= trainer.training
        if self._has_trained:
            return False
        # A Trainer that was told how long to train validates first to get a baseline. LightningCLI
        # tells every Trainer that, so there the subcommand decides.
        will_train = trainer.max_epochs is not None or trainer.max_steps != -1
        return not (trainer.validating and will_train and "validate" not in sys.argv)

    @guarded
    def _begin_training_batch(self, trainer: Any, batch: Any, *_: Any) -> None:
        if not self._step:
            self._global_step = trainer.global_step
            # Under manual optimization, `global_step` counts each optimizer's steps.
            is_automatic = trainer.lightning_module.automatic_optimization
            done = self._global_step if is_automatic else trainer.fit_loop.total_batch_idx
            self._step.enter(self._job.step(done + 1))
        self._job.add_work(_elements(batch))

    @guarded
    def _end_training_batch(self, trainer: Any) -> None:
        is_accumulating = (
            trainer.global_step == self._global_step
            and trainer.lightning_module.automatic_optimization
        )
        if not is_accumulating:
            self._step.leave()

    @guarded
    def _begin_inference_batch(self, batch: Any, *_: Any) -> None:
        self._step.enter(self._job.step())
        self._job.add_work(_elements(batch))


def _elements(batch: Any, depth: int = 3) -> int:
    """The size of the batch's tensors. A long list counts as many times its first item."""
    if callable(count := getattr(type(batch), "numel", None)):
        return int(count(batch))
    if depth == 0:
        return 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif hasattr(batch, "__dataclass_fields__"):
        batch = [getattr(batch, name) for name in batch.__dataclass_fields__]
    if not isinstance(batch, list | tuple):
        return 0
    if len(batch) > _MAX_BATCH_PARTS:
        return len(batch) * _elements(batch[0], depth - 1)
    return sum(_elements(part, depth - 1) for part in batch)
