"""Puts a search's command under the supervisor that applies settings and measures throughput."""

import sys

from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import LEAST_STEPS, STEADY_STEPS, STEADY_THROUGHPUT, SUPERVISOR_MODULE
from trimtab_protos.trimtab.optimizer import v1 as api


def measure_trials(spec: api.ExperimentSpec, steps: int | None, *, unguarded: bool) -> None:
    """Leaves the spec as it is, unless `steps` is given or a metric needs the supervisor."""
    from trimtab.settings import check_settings, settings_among

    assert spec.command is not None
    metrics = {each.metric for each in spec.objectives} | {each.metric for each in spec.limits}
    if steps is None and not metrics & {STEADY_THROUGHPUT, STEADY_STEPS}:
        if unguarded:
            raise InvalidInputError("unguarded: these trials have no guard; give steps, or drop it")
        return
    if steps is not None and steps < LEAST_STEPS:
        raise InvalidInputError(f"steps: {steps} is too few to measure; give {LEAST_STEPS} or more")
    command = spec.command
    if not command.words or not command.words[0]:
        raise InvalidInputError("command: it is empty; give it after --")
    names = settings_among((each.name for each in spec.parameters), command.words)
    for each in (each for each in spec.parameters if each.name in names):
        for value in each.choices or (each.low, each.high):
            check_settings({each.name: value}, f"param {each.name}")
        if not (each.choices or each.step.isdigit()):
            raise InvalidInputError(f"param {each.name}: its step must be a whole number")
    check_settings({n: v for n, v in spec.baseline.items() if n in names}, "baseline")
    command.words = [
        *(sys.executable, "-P", "-m", SUPERVISOR_MODULE),
        *([f"--steps={steps}"] if steps else []),
        *(["--unguarded"] if unguarded else []),
        *(f"--set={name}={{{name}}}" for name in names),
        "--",
        *command.words,
    ]
