"""Hugging Face's Trainer: its steps, evaluation, prediction and saves.

A callback of ours would show in the Trainer's lists and logs, and its place among the script's own
would be uncertain. So this listens where the Trainer dispatches events to all of its callbacks.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations._wrapping import OpenBlock, enclose, intercept


def install(job: Job) -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    handler = sys.modules["transformers.trainer_callback"].CallbackHandler
    if not hasattr(handler, "call_event"):
        return
    marks = _TrainerMarks(job)
    intercept(handler, "call_event", marks.on_event)
    intercept(trainer, "train", marks.on_train)
    intercept(trainer, "evaluate", partial(marks.on_inference, "evaluate"))
    intercept(trainer, "predict", partial(marks.on_inference, "predict"))
    intercept(trainer, "compute_loss_context_manager", marks.on_loss_context)
    enclose(trainer, ("_save_checkpoint", "save_model"), job.checkpoint)
    # A subclass's `evaluate` often does its own work, without calling the base class's.
    enclose(trainer, ("_evaluate",), job.evaluation)
    if models := sys.modules.get("transformers.modeling_utils"):
        enclose(models.PreTrainedModel, ("save_pretrained",), job.checkpoint)


class _TrainerMarks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._step = OpenBlock()
        self._has_trained = False
        self._batches_are_steps = False

    def on_event(
        self, original: Any, /, handler: Any, event: str, *args: Any, **kwargs: Any
    ) -> Any:
        if event == "on_step_begin":
            self._begin_step(*args)
        control = original(handler, event, *args, **kwargs)
        # A callback may end an epoch between the batches of one step.
        if event in ("on_step_end", "on_epoch_end") or (
            event == "on_prediction_step" and self._batches_are_steps
        ):
            self._step.leave()
        return control

    def on_train(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_trained = True
        with self._job.take_over("step", "evaluation"):
            try:
                return original(*args, **kwargs)
            finally:
                self._step.leave()

    def on_inference(
        self, method: str, original: Any, /, trainer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # `evaluate` calls itself for each of several data sets.
        if self._batches_are_steps:
            return original(trainer, *args, **kwargs)
        is_the_job = not self._has_trained and (
            method == "predict" or getattr(trainer, "train_dataset", None) is None
        )
        with (
            self._job.take_over("step", "evaluation"),
            self._step_per_batch(trainer) if is_the_job else self._job.evaluation(),
        ):
            return original(trainer, *args, **kwargs)

    @contextmanager
    def on_loss_context(self, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The Trainer holds this context around `compute_loss`, whichever class defines that."""
        with self._job.forward(), original(*args, **kwargs) as entered:
            yield entered

    @guarded
    def _begin_step(self, arguments: Any, state: Any, control: Any) -> None:
        self._step.leave()
        self._step.enter(self._job.step(state.global_step + 1))

    @contextmanager
    def _step_per_batch(self, trainer: Any) -> Iterator[None]:
        """No event comes before a batch, and subclasses replace `prediction_step` altogether."""
        original, attributes = trainer.prediction_step, vars(trainer)
        was_set = "prediction_step" in attributes

        def prediction_step(*args: Any, **kwargs: Any) -> Any:
            self._step.leave()
            self._step.enter(self._job.step())
            with self._job.forward():
                return original(*args, **kwargs)

        attributes["prediction_step"] = prediction_step
        self._batches_are_steps = True
        try:
            yield
        finally:
            self._batches_are_steps = False
            self._step.leave()
            if was_set:
                attributes["prediction_step"] = original
            else:
                attributes.pop("prediction_step", None)
