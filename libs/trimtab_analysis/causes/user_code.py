"""The user's own code takes time that is not the model's.

Outside the passes, any function may be at fault. Within them, and where the loss is worked out, it
takes a sign that the function is no part of the model: it runs Python and not tensor operations,
calls a library that no model is made of, is a hook, or has only lately begun to take time.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Mask
from trimtab_analysis.profiles.comparing import Difference, Steps
from trimtab_analysis.profiles.found import Found, Shared, shared
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Function, beneath, function_of, own_frames
from trimtab_analysis.profiles.stretches import A_TENTH, Cost, cost_on_host, share_in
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
# Their metrics are modules, and are no part of the model for that.
_METRICS = {"torchmetrics", "torcheval"}
_GLUE = ("contextlib.", "functools.", "typing.", "threading.", "multiprocessing.")
# Calls that make the host wait for a device, and have no gradient.
_SYNCHRONISING = ("item", "tolist", "numpy", "cpu", "float", "synchronize", "device_get")
_WAITS = ("wait", "sleep", "select", "get", "acquire", "join", "readinto", "recv", "_recv")
_MOST_SUSPECTS = 40
_MOSTLY = 0.55
_FEWEST_SAMPLES = 6
# The loop's own lines always do a little of this and that.
_LEAST_INLINE = 0.125
# A GAN or a Q-network runs its own model without gradients in every step, though not for this long.
_LEAST_IN_INFERENCE = 0.25
_LEAST_IN_A_THREAD = 0.25

# A function, with a line of it or a library that it calls where the function alone says too little.
_Suspect = tuple[Function, int | str]


def in_profiles(run: Run) -> Iterator[Found]:
    suspects = {timeline: _suspects(run, timeline) for timeline in run.ranks}
    totals: defaultdict[_Suspect, float] = defaultdict(float)
    for timeline, found in suspects.items():
        for suspect, rows in found.items():
            totals[suspect] += float(timeline.total(rows) @ timeline.training)
    for suspect in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_SUSPECTS]:
        cost = functools.partial(_cost, run, suspects, suspect)
        yield from (_found(run, each) for each in shared(run, cost))
    for function in sorted({each for timeline in run.ranks for each in _newcomers(run, timeline)}):
        cost = functools.partial(_cost_since_it_came, function)
        yield from (_found(run, each) for each in shared(run, cost))
    yield from _busy_threads(run)


def on_one_rank(run: Run, difference: Difference, function: Function) -> Found:
    """For a function that the rank's peers do not run."""
    timeline, stretch = difference.slow.timeline, difference.stretch
    rows = _rows_within(timeline, function)
    share = share_in(timeline.total(rows), timeline.stepping, stretch.inside)
    cost = Cost(timeline, rows, stretch, share)
    return _found(run, next(shared(run, lambda each, _: cost if each is timeline else None)))


def _found(run: Run, each: Shared) -> Found:
    worst = each.worst
    location = run.locate(worst.timeline, worst.rows, worst.stretch.inside)
    what, advice = "takes", "Do this less often, make it cheaper, or move it out of the loop."
    if run.on_gpu and _synchronises(worst.timeline, worst.rows):
        what = "waits for the GPU, which then stands idle for"
        advice = "Keep such values on the GPU, and read them once in many steps."
    summary = (
        f"{location or 'Code outside the passes'} {what} {worst.share:.0%} of the "
        f"time{each.on_ranks}{each.since}."
    )
    return each.found("user_code", location, summary, advice)


def _cost(
    run: Run,
    suspects: dict[Timeline, dict[_Suspect, Mask]],
    suspect: _Suspect,
    timeline: Timeline,
    part: float,
) -> Cost | None:
    rows = suspects[timeline].get(suspect)
    if rows is None or not (rows := rows & ~timeline.blamed).any():
        return None
    least = _LEAST_INLINE if suspect[0] in run.loop and not suspect[1] else A_TENTH
    inferring = timeline.total(rows & timeline.select(_is_inference))
    if share_in(inferring, timeline.total(rows), timeline.training) > 0.3:
        least = _LEAST_IN_INFERENCE
    spoken_for = 0.0
    if run.on_gpu and _synchronises(timeline, rows):
        # The wait itself is the GPU's work. It costs the idleness that nothing else explains.
        spoken_for = share_in(timeline.total(timeline.blamed), timeline.stepping, timeline.training)
    cost = cost_on_host(timeline, rows, least=part * least, spoken_for=spoken_for)
    if cost is None or not cost.stretch.outside.any():
        return cost
    # A few samples may fall close together by chance.
    return (
        cost if timeline.counts[rows].sum(axis=0) @ cost.stretch.inside >= _FEWEST_SAMPLES else None
    )


def _suspects(run: Run, timeline: Timeline) -> dict[_Suspect, Mask]:
    model = _Model(run, timeline)
    outside: defaultdict[_Suspect, list[int]] = defaultdict(list)
    within: defaultdict[_Suspect, list[int]] = defaultdict(list)
    for number in np.flatnonzero(timeline.own).tolist():
        row = timeline.rows[number]
        own = own_frames(row.stack)
        if not own or row.state & DEVICE_BUSY or _is_ordinary(row):
            continue
        called = next((frame for frame in own if function_of(frame) not in run.loop), None)
        if _is_inference(row):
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
        is_telling = timeline.counts[numbers].sum() >= _FEWEST_SAMPLES
        # Without a framework, what fills the whole step is the model, however it is written.
        is_the_model = not model.has_framework and weights[numbers].sum() > 0.8 * (
            weights @ timeline.own
        )
        if (
            is_telling
            and weights[odd].sum() > _MOSTLY * weights[numbers].sum()
            and not is_the_model
        ):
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

    @property
    def may_hide_other_work(self) -> bool:
        """A script that marks its own passes, and has no framework, is taken at its word."""
        return self.has_framework or not self._marks_passes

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
        if self.has_framework and below and below[0].function in (*_SYNCHRONISING, "sleep"):
            return True
        # An optimizer loops over its parameters by design, and a recurrent layer over time.
        by_design = (
            row.state & AFTER_BACKWARD or own_frames(row.stack)[-1].function in _MODEL_METHODS
        )
        loops = self.has_framework and row.state & LOOPING and not by_design
        return bool(row.state & INTERPRETING or loops)


def _is_inference(row: Row) -> bool:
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


def _synchronises(timeline: Timeline, rows: Mask) -> bool:
    waits = timeline.select(lambda row: row.stack and row.stack[-1].function in _SYNCHRONISING)
    return share_in(timeline.total(rows & waits), timeline.total(rows), timeline.training) > 0.5


def _rows_within(timeline: Timeline, function: Function) -> Mask:
    return timeline.own & timeline.select(
        lambda row: not row.state & DEVICE_BUSY and function in map(function_of, row.stack)
    )


def _newcomers(run: Run, timeline: Timeline) -> list[Function]:
    """Those that are worth a look at when they began to take time."""
    latest = timeline.training * (np.cumsum(timeline.training[::-1])[::-1] <= 8)
    steps = Steps(timeline, latest)
    return [
        function
        for function, spent in steps.functions()[0].items()
        if function not in run.loop and spent > A_TENTH / 2 * steps.seconds
    ]


def _cost_since_it_came(function: Function, timeline: Timeline, part: float) -> Cost | None:
    cost = cost_on_host(timeline, _rows_within(timeline, function), least=part * A_TENTH)
    if part < 1:  # It is known to have come on another rank.
        return cost
    if cost is None or not cost.stretch.before.any():
        return None
    # Of the rank's own work, since early compilations or stalls make every other share small.
    spent, own = timeline.total(cost.rows), timeline.total(timeline.own)
    now, usual = (
        share_in(spent, own, each) for each in (cost.stretch.inside, cost.stretch.outside)
    )
    # It must have been missed so often that this was no chance.
    expected = now * (timeline.counts[timeline.own].sum(axis=0) @ cost.stretch.outside)
    return cost if usual < now / 6 and expected >= _FEWEST_SAMPLES else None


def _busy_threads(run: Run) -> Iterator[Found]:
    """Another thread's Python keeps the interpreter from the steps, and slows all their parts."""

    def cost(timeline: Timeline, part: float) -> Cost | None:
        rows = timeline.of(Part.THREAD)
        rows &= timeline.select(_runs_users_python)
        return cost_on_host(timeline, rows, least=part * _LEAST_IN_A_THREAD)

    for each in shared(run, cost):
        worst = each.worst
        location = run.locate(worst.timeline, worst.rows, worst.stretch.inside)
        summary = (
            f"{location} holds the interpreter from another thread for {worst.share:.0%} of the "
            f"time{each.on_ranks}{each.since}."
        )
        advice = "Every operation of a step then waits its turn. Move that work to another process."
        found = each.found("user_code", location, summary, advice)
        # Threads share the interpreter evenly at worst. Earlier steps, if any, give the real cost.
        slowdown = 1 + worst.share
        if found.usual_step_seconds:
            slowdown = max(slowdown, found.step_seconds / found.usual_step_seconds)
        found.finding.slowdown = round(slowdown, 3)
        worst.timeline.drag = worst.stretch.inside * (1 - 1 / slowdown)
        yield replace(found, slows_everything=True)


def _runs_users_python(row: Row) -> bool:
    """A thread that has just been busy is sampled while it waits, too."""
    return bool(own_frames(row.stack)) and row.stack[-1].function not in _WAITS
