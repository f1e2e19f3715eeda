"""Finds the user's functions whose time may not be the model's own work.

Outside the passes, any function may be at fault. Within them, and where the loss is worked out, it
takes a sign that the function is no part of the model: it runs Python and not tensor operations,
calls a library that no model is made of, is a hook, or has only lately begun to take time.
"""

import itertools
from collections import defaultdict

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Mask
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Function, beneath, function_of, own_frames
from trimtab_analysis.profiles.timeline import PASSES, Part, Row, Stack, Timeline
from trimtab_core import phases
from trimtab_core.frames import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    DEVICE_BUSY,
    INTERPRETING,
    LOOPING,
    NATIVE,
    PYTHON,
)

# What every training loop does between the passes.
_ORDINARY = ("torch.optim.", "torch.amp.", "torch.cuda.amp.", "torch.nn.utils.clip_grad.")
_ORDINARY_FUNCTIONS = ("zero_grad",)
_MODEL_METHODS = ("forward", "backward", "__call__")
_NUMERIC = {"torch", "jax", "jaxlib", "flax", "optax", "einops", "triton", "torchvision", NATIVE}
_NUMERIC_WITHOUT_A_FRAMEWORK = {"numpy", "scipy"}
# These libraries' metrics have a `forward`, and are still no part of the model.
_METRICS = {"torchmetrics", "torcheval"}
_GLUE = ("contextlib.", "functools.", "typing.", "threading.", "multiprocessing.")
# Calls that make the host wait for a device, and have no gradient.
SYNCHRONISING = ("item", "tolist", "numpy", "cpu", "float", "synchronize", "device_get")
_MOSTLY = 0.55
FEWEST_SAMPLES = 6

# A function, with a line of it or a library that it calls where the function alone says too little.
Suspect = tuple[Function, int | str]


def suspects_in(run: Run, timeline: Timeline) -> dict[Suspect, Mask]:
    """The rows of the timeline that belong to each suspect."""
    model = _Model(run, timeline)
    outside: defaultdict[Suspect, list[int]] = defaultdict(list)
    within: defaultdict[Suspect, list[int]] = defaultdict(list)
    for number in np.flatnonzero(timeline.own).tolist():
        row = timeline.rows[number]
        own = own_frames(row.stack)
        if not own or row.state & DEVICE_BUSY or _is_ordinary(row):
            continue
        called = next((frame for frame in own if function_of(frame) not in run.loop), None)
        if is_inference(row):
            if called is not None:
                outside[function_of(called), 0].append(number)
        elif model.holds(row):
            if model.may_hide_other_work:
                is_inline = own[-1].function in _MODEL_METHODS or function_of(own[-1]) in run.loop
                within[function_of(own[-1]), own[-1].line * is_inline].append(number)
        elif called is not None:
            outside[function_of(called), 0].append(number)
        elif not any(function_of(frame) in run.loop for frame in beneath(row.stack)):
            outside[function_of(own[-1]), 0].append(number)
        elif library := model.foreign_library(row):
            # A trainer's own loop, in which a logger or a progress bar may take the time.
            outside[function_of(own[-1]), library].append(number)
    weights = timeline.seconds @ timeline.training
    for suspect, numbers in within.items():
        odd = [number for number in numbers if model.is_odd(timeline.rows[number])]
        is_telling = timeline.counts[numbers].sum() >= FEWEST_SAMPLES
        # Without a framework, what fills the whole step is the model, however it is written.
        is_the_model = not model.has_framework and weights[numbers].sum() > 0.8 * (
            weights @ timeline.own
        )
        is_mostly_odd = weights[odd].sum() > _MOSTLY * weights[numbers].sum()
        if is_telling and is_mostly_odd and not is_the_model:
            outside[suspect] += numbers
    rows = np.arange(len(timeline.rows))
    return {suspect: np.isin(rows, numbers) for suspect, numbers in outside.items()}


class _Model:
    """Tells the model's own work on one rank from the rest."""

    def __init__(self, run: Run, timeline: Timeline) -> None:
        frames = {frame for row in timeline.rows for frame in row.stack}
        self.has_framework = bool(timeline.last(signals.PARAMETERS)) or any(
            frame.library in ("torch", "jax") for frame in frames
        )
        self._marks_passes = any(phases.FORWARD in row.phases for row in timeline.rows)
        self._learns = bool(timeline.of(Part.BACKWARD).any())
        self._has_optimizer = bool(timeline.of(Part.OPTIMIZER).any())
        self._libraries = _NUMERIC | {
            frame.library
            for frame in frames
            if frame.function == "forward" or function_of(frame) in run.loop
        }
        self._libraries -= {PYTHON, *_METRICS}
        if not self.has_framework:
            self._libraries |= _NUMERIC_WITHOUT_A_FRAMEWORK
        # A script that marks its own passes, and has no framework, is taken at its word.
        self.may_hide_other_work = self.has_framework or not self._marks_passes

    def holds(self, row: Row) -> bool:
        if not self._marks_passes:
            return phases.STEP in row.phases
        is_loss = self._learns and row.state & AFTER_FORWARD
        is_update_by_hand = not self._has_optimizer and row.state & AFTER_BACKWARD
        return bool(row.part in PASSES or is_loss or is_update_by_hand)

    def foreign_library(self, row: Row) -> str:
        found = (frame.library for frame in beneath(row.stack))
        return next((each for each in found if each not in self._libraries and each != PYTHON), "")

    def is_odd(self, row: Row) -> bool:
        below = [frame for frame in beneath(row.stack) if not frame.name.startswith(_GLUE)]
        if _is_in_a_hook(row.stack):
            return True
        if below and below[0].library != NATIVE:
            return below[0].library not in self._libraries
        if self.has_framework and below and below[0].function in (*SYNCHRONISING, "sleep"):
            return True
        # An optimizer loops over its parameters by design, and a recurrent layer over time.
        by_design = (
            row.state & AFTER_BACKWARD or own_frames(row.stack)[-1].function in _MODEL_METHODS
        )
        loops = self.has_framework and row.state & LOOPING and not by_design
        return bool(row.state & INTERPRETING or loops)


def is_inference(row: Row) -> bool:
    return phases.INFERENCE in row.phases and phases.FORWARD not in row.phases


def _is_ordinary(row: Row) -> bool:
    return row.part is Part.OTHER and any(
        frame.name.startswith(_ORDINARY) or frame.function in _ORDINARY_FUNCTIONS
        for frame in beneath(row.stack)
    )


def _is_in_a_hook(stack: Stack) -> bool:
    """A module or autograd calls the user's function, and it is no method of the model."""
    own = own_frames(stack)
    return any(
        caller.name.startswith(("torch.nn.modules.module.", "torch.autograd.graph."))
        and caller.function in ("inner", "_engine_run_backward")
        and callee in own
        and not any(frame.function in _MODEL_METHODS for frame in own[own.index(callee) :])
        for caller, callee in itertools.pairwise(stack)
    )
