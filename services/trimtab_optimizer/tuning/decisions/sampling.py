"""Feeds an experiment's trials to its search. Slow: keep it off the event loop."""

from collections.abc import Sequence

from trimtab_core.terms import TUNE
from trimtab_experiments.ranking import as_searched, observation_of
from trimtab_experiments.spec import spec_of
from trimtab_optimizer.tuning.decisions import leaders
from trimtab_optimizer.tuning.decisions.ordering import for_running_server
from trimtab_optimizer.tuning.decisions.warm_start import Earlier
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial, WarmStart
from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.search import Search
from trimtab_search.space import Space


class Sampling:
    def __init__(self, experiment: Experiment, space: Space, history: Sequence[Earlier]) -> None:
        self._spec = spec = spec_of(experiment)
        self._space = space
        self._history = history
        maximize = [objective.maximize for objective in spec.objectives]
        problem = Problem(space, maximize, spec.seed, history, as_morphling=experiment.kind != TUNE)
        self._search = Search(spec.algorithm, problem)
        self._observed: list[Observation] = []
        # The earlier experiments that the search has a use for, and how far it follows each.
        self.warm_start: list[WarmStart] | None = None

    def suggest(self, trials: Sequence[Trial]) -> dict[str, str] | None:
        """An untried configuration, or None if there is none."""
        if values := leaders.worth_trying_for_more_cores(self._spec, self._space, trials):
            return values
        if values := for_running_server(self._spec, self._space, trials):
            return values
        for position, known in enumerate(self._observed):
            if known.outcome is Outcome.PENDING:
                self._observed[position] = self._observe(trials[position])
        self._observed += map(self._observe, trials[len(self._observed) :])
        chosen = self._search.suggest(self._observed)
        if self._history:
            weights = self._search.history_weights()
            self.warm_start = [
                WarmStart(each.name, each.uid, len(each.trials), weights[each.name])
                for each in self._history
                if each.name in weights
            ]
        return chosen[0] if chosen else None

    def _observe(self, trial: Trial) -> Observation:
        # The baseline need not lie in the space.
        if not self._space.holds(trial.values):
            return Observation(trial.values, Outcome.IGNORED)
        return observation_of(self._spec, as_searched(self._spec, trial))
