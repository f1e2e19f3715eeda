"""Infers steps, passes and evaluation from the order in which a script calls PyTorch.

- A step runs from the first training forward pass to the leading optimizer's step. Gradient
  accumulation and several optimizers therefore make one step each time round.
- With no optimizer, a step runs from a forward pass to the next use of the loader. With no loader
  either, it runs to the leading module's next forward pass.
- A forward pass that trains nothing begins an evaluation, unless it comes in every step, as a
  teacher's does. The evaluation lasts until training goes on or a checkpoint is saved.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

import torch

from trimtab import Job, signals
from trimtab.integrations._wrapping import OpenBlock
from trimtab.integrations.pytorch.debug_modes import report_launch_blocking
from trimtab.integrations.pytorch.dynamo import FAILED, Args, Kwargs, bookkeeping, is_compiling
from trimtab.integrations.pytorch.tracking import Lead, Loader, Model, Notes, largest_tensor


class Loop:
    """The state of the script's loop.

    There is one for the process, since autograd and DataParallel use threads of their own.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.in_pass = self.is_compiling = False
        self._thread = 0
        # The threads that are inside a loader or a save. What they call there is part of it.
        self._busy: set[int] = set()
        self._models: Notes[Model | bool] = Notes()
        self._loaders: Notes[Loader] = Notes()
        self._training_data: Notes[bool] = Notes()
        self._lead = Lead()
        self._step, self._evaluation, self._optimizing = OpenBlock(), OpenBlock(), OpenBlock()
        self._steps = 0
        self._has_optimizer = self._has_backward = False
        self._in_optimizer = self._awaits_backward = False
        # The models that this step has trained, each with its `training` flag.
        self._trained: dict[Model, bool] = {}
        self._last_with_gradients: Model | None = None
        # The loader whose batch no training pass has used yet, and the iterator that gave it.
        self._batch_source: Loader | None = None
        self._iterator: Callable[[], object] | None = None

    # Passes

    @bookkeeping
    def begin_forward(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        model = self._model_of(module)
        thread = get_ident()
        if model is None or thread in self._busy or self._is_tracing():
            return None
        self._thread = thread
        self._give_way()
        # The passes that an optimizer runs through its closure are not its own time.
        self._optimizing.leave()
        has_gradients, mode = torch.is_grad_enabled(), bool(module.training)
        if not self._has_optimizer and (has_gradients or not self._has_backward):
            if self._step and self._is_next_step(module):
                self._end_step()
            elif not self._step:
                self._lead.is_held_by(module)
            self._train(model, mode, (args, kwargs))
        elif has_gradients and (mode or model.trained_mode is False or not self._steps):
            self._train(model, mode, (args, kwargs))
        else:
            if has_gradients:
                self._last_with_gradients = model
            self._run_passively(model, mode)
            if model.trained_mode is not None and not (has_gradients or self._awaits_backward):
                return self._enter_pass(self.job.inference())
        return self._enter_pass(self.job.forward())

    @bookkeeping
    def end_forward(self, block: Any) -> None:
        self.in_pass = False
        block.__exit__(None, None, None)

    @bookkeeping
    def begin_backward(self, args: Args, kwargs: Kwargs) -> Any:
        if self.in_pass or get_ident() in self._busy or self._is_tracing():
            return None
        self._give_way()
        self._optimizing.leave()
        self._has_backward, self._awaits_backward = True, False
        if self._has_optimizer and not self._evaluation:
            self._begin_step()
        return self._enter_pass(self.job.backward())

    @bookkeeping
    def end_backward(self, block: Any, result: Any) -> None:
        self.end_forward(block)
        if self._in_optimizer:
            self._optimizing.enter(self.job.optimizer())

    def _enter_pass(self, block: Any) -> Any:
        block.__enter__()
        self.in_pass = True
        return block

    def _is_tracing(self) -> bool:
        return self.is_compiling or is_compiling() or bool(torch._C._get_tracing_state())

    def _model_of(self, module: Any) -> Model | None:
        model = self._models.get(module)
        if model is None:
            # Losses, metrics and transforms are modules too, and have no parameters.
            parameters = list(module.parameters())
            model = Model(parameters) if parameters else False
            if not any(map(torch.nn.parameter.is_lazy, parameters)):
                self._models.put(module, model)
        return model if isinstance(model, Model) else None

    def _train(self, model: Model, mode: bool, inputs: tuple[Args, Kwargs]) -> None:
        self._evaluation.leave()
        self._begin_step()
        self._trained[model] = mode
        self._awaits_backward = True
        source, self._batch_source = self._batch_source, None
        if source is not None and not source.trains:
            source.trains = True
            self.job.count(signals.EPOCHS, 1)
            self._training_data.put(source.dataset(), True)
        self.job.add_work(max(largest_tensor(each, 3) for each in inputs))
        self.job.count(signals.PARAMETERS, model.size)
        if model.is_sharded:
            self.job.count(signals.SHARDED, 1)

    def _run_passively(self, model: Model, mode: bool) -> None:
        """Place a forward pass that trains nothing: in the step, or in an evaluation."""
        is_routine = model.is_routine(mode, self._steps)
        if self._awaits_backward:
            return
        if not self._has_optimizer and self._trained:
            self._end_step()
            is_routine = False
        if self._evaluation or not self._steps:
            return
        source = self._batch_source
        has_training_batch = source is not None and source.trains
        is_switched_to_eval = model.trained_mode is True and not mode
        if is_routine and (has_training_batch or not is_switched_to_eval):
            if source is None or has_training_batch:
                self._begin_step()
            return
        if source is not None:
            source.evaluates = True
        self._begin_evaluation()

    # Steps and evaluations

    def _is_next_step(self, module: Any) -> bool:
        """Say whether a forward pass begins a step, in a loop that has no optimizer."""
        is_inside_a_batch = self._iterator is not None and self._iterator() is not None
        return not is_inside_a_batch and self._lead.is_held_by(module)

    def _begin_step(self) -> None:
        if not self._step:
            self._step.enter(self.job.step())

    def _end_step(self) -> None:
        for model, mode in self._trained.items():
            model.trained_mode = mode
        self._trained.clear()
        self._awaits_backward = False
        self._steps += 1
        if self._steps == 1:
            report_launch_blocking(self.job)
        self._step.leave()

    def _begin_evaluation(self) -> None:
        if not self._evaluation:
            if not self._trained:
                self._step.discard()
            self._evaluation.enter(self.job.evaluation())

    def make_way_for_step(self) -> None:
        """For a step that calls no module or optimizer, and so would close nothing that is open."""
        self._step.discard()
        self._evaluation.leave()

    def _give_way(self) -> None:
        """Close what we hold open of a kind that a framework or the script now marks."""
        if self._step and self.job.is_taken("step"):
            self._step.discard()
        if self._evaluation and self.job.is_taken("evaluation"):
            self._evaluation.leave()

    # Optimizers

    @bookkeeping
    def note_optimizer(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._lead = Lead()
            self._step.discard()
            self._trained.clear()
            self._steps, self._awaits_backward = 0, False

    @bookkeeping
    def begin_optimizer(self, args: Args, kwargs: Kwargs) -> Any:
        """The first argument is the optimizer. One that steps inside another's step is ignored."""
        if self._in_optimizer or self._is_tracing():
            return None
        self._give_way()
        self._evaluation.leave()
        self._optimizing.enter(self.job.optimizer())
        self._in_optimizer = True
        return args[:1] or None

    @bookkeeping
    def begin_scaler(self, args: Args, kwargs: Kwargs) -> Any:
        """GradScaler's step stands for the optimizer's, which it skips after an overflow."""
        return self.begin_optimizer(args[1:] or (kwargs["optimizer"],), {})

    @bookkeeping
    def end_optimizer(self, begun: Args, result: Any) -> None:
        self._in_optimizer = False
        self._optimizing.leave()
        if result is FAILED or not self._lead.is_held_by(begun[0]):
            return
        saw_forward = bool(self._trained)
        if not saw_forward and self._last_with_gradients is not None:
            # What looked like an evaluation was a model being trained in eval mode.
            self._trained[self._last_with_gradients] = False
            saw_forward = True
        self._last_with_gradients = None
        self._begin_step()
        self._end_step()
        if not saw_forward:
            # The forward pass is compiled out of our sight, so a step runs from the last one's end.
            self._begin_step()

    # Loaders and saves

    @bookkeeping
    def begin_iteration(self, args: Args, kwargs: Kwargs) -> Any:
        loader = self._loaders.get(args[0])
        if loader is None:
            dataset = args[0].dataset
            loader = Loader(has_training_data=bool(self._training_data.get(dataset)))
            with suppress(TypeError):
                loader.dataset = weakref.ref(dataset)
            self._loaders.put(args[0], loader)
        if loader.trains:
            self.job.count(signals.EPOCHS, 1)
        return self._begin_loading(loader, None)

    @bookkeeping
    def end_iteration(self, begun: Args, iterator: Any) -> None:
        block, loader, _ = begun
        self.end_busy(block, None)
        if iterator is not FAILED:
            self._loaders.put(iterator, loader)

    @bookkeeping
    def begin_batch(self, args: Args, kwargs: Kwargs) -> Any:
        iterator = args[0]
        loader = self._loaders.get(iterator) or self._loaders.put(iterator, Loader())
        return self._begin_loading(loader, iterator)

    @bookkeeping
    def end_batch(self, begun: Args, batch: Any) -> None:
        block, loader, iterator = begun
        if batch is FAILED:
            block.discard()
        self.end_busy(block, None)
        if self._is_the_loop():
            self._batch_source = None if batch is FAILED else loader
            self._iterator = None if batch is FAILED else weakref.ref(iterator)

    @bookkeeping
    def begin_shutdown(self, args: Args, kwargs: Kwargs) -> Any:
        if self.in_pass or get_ident() in self._busy or sys.is_finalizing():
            return None
        return self._enter_busy(self.job.loading(traced=False))

    def _begin_loading(self, loader: Loader, iterator: Any) -> Any:
        if get_ident() in self._busy:
            return None
        if self._is_the_loop():
            self._give_way()
            if not self._has_optimizer and self._step:
                self._end_step()
            if loader.trains or (loader.has_training_data and not loader.evaluates):
                self._evaluation.leave()
            elif loader.evaluates:
                self._begin_evaluation()
        return self._enter_busy(self.job.loading(traced=iterator is not None)), loader, iterator

    @bookkeeping
    def begin_save(self, args: Args, kwargs: Kwargs) -> Any:
        # Pickling a tensor saves its storage, and that is no checkpoint.
        if args and torch.is_storage(args[0]):
            return None
        # A save in the background holds nothing up.
        if not self._is_the_loop() or get_ident() in self._busy or self._is_tracing():
            return None
        self._give_way()
        self._evaluation.leave()
        return self._enter_busy(self.job.checkpoint())

    @bookkeeping
    def end_busy(self, block: Any, result: Any) -> None:
        self._busy.discard(get_ident())
        block.__exit__(None, None, None)

    def _enter_busy(self, block: Any) -> Any:
        block.__enter__()
        self._busy.add(get_ident())
        return block

    def _is_the_loop(self) -> bool:
        return not self.in_pass and self._thread in (0, get_ident())

    @bookkeeping
    def begin_worker(self, args: Args, kwargs: Kwargs) -> None:
        # Nothing that a worker calls is a pass or a step.
        self.in_pass = True
        self._busy.add(get_ident())
        self.job.sample_worker()
