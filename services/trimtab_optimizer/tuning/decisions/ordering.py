"""Orders trials so that a server is started less often, where the order decides nothing."""

from collections.abc import Sequence

from trimtab_experiments.spec import most_trials
from trimtab_experiments.states import State
from trimtab_optimizer.tuning.decisions import commands, serving
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.algorithms import GRID
from trimtab_search.space import Choices, Space, extremes

_MOST_LOADS = 10_000


def for_running_server(
    spec: ExperimentSpec, space: Space, trials: Sequence[Trial]
) -> dict[str, str] | None:
    """Another load for the server of the trial that ended last.

    Only a grid takes these, or a search that is going to try everything anyway.
    """
    if not serving.is_reusable(spec):
        return None
    may_end_sooner = spec.goal is not None or spec.timeout_seconds
    if spec.algorithm != GRID and (may_end_sooner or spec.max_trials < most_trials(spec)):
        return None
    ended = [(trial.ended_at, trial.number) for trial in trials if trial.ended_at]
    if not ended or (last := trials[max(ended)[1] - 1]).state != State.SUCCEEDED:
        return None
    running = commands.server_container(spec, last.values)

    def keeps_server(name: str, value: str) -> bool:
        return commands.server_container(spec, {**last.values, name: value}) == running

    loads = Space.of(
        {
            name: each
            if all(keeps_server(name, value) for value in extremes(each)[-2:])
            else Choices((last.values[name],))
            for name, each in space.dimensions.items()
        }
    )
    if loads.size > _MOST_LOADS:
        return None
    taken = {space.key(trial.values) for trial in trials}
    untried = (each for each in loads.grid(as_morphling=False) if space.key(each) not in taken)
    return next(filter(space.holds, untried), None)
