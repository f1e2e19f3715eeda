"""An Optuna study that is kept in step with a search's trials, so that a sampler can be asked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.samplers import BaseSampler, RandomSampler

from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.space import Dimension, Key
from trimtab_search.studies import FINISHED, finished_trial, new_study
from trimtab_search.studies.codings import Coding


class LiveStudy:
    """`retell` may change a finished trial before the study learns of it."""

    def __init__(
        self,
        problem: Problem,
        coding: Callable[[Dimension], Coding],
        retell: Callable[[Observation], Observation] = lambda trial: trial,
    ) -> None:
        self._problem = problem
        self._retell = retell
        self._codings = {name: coding(each) for name, each in problem.space.dimensions.items()}
        self.distributions = {name: each.distribution for name, each in self._codings.items()}
        self.study = new_study(problem.maximize)
        # Optuna's trials that await a result. A sampler may propose one configuration repeatedly.
        self._open: dict[Key, list[optuna.Trial]] = {}
        # Where each configuration is among the search's trials.
        self._positions: dict[Key, int] = {}
        self._trials_seen = 0

    def proposals(
        self, sampler: BaseSampler, trials: Sequence[Observation]
    ) -> Iterator[dict[str, str]]:
        """What the sampler proposes after these trials. Each proposal then counts as running.

        One that breaks a rule is moved to an allowed one nearby, whose result it is later told.
        """
        self._add_new(trials)
        self._tell_results(trials)
        self.study.sampler = sampler
        while True:
            asked = self.study.ask(self.distributions)
            values = self._problem.space.within_rules(self.decode(asked.params))
            self._open.setdefault(self._problem.space.key(values), []).append(asked)
            yield values

    def decode(self, params: Mapping[str, Any]) -> dict[str, str]:
        return {name: each.decode(params[name]) for name, each in self._codings.items()}

    def _add_new(self, trials: Sequence[Observation]) -> None:
        # Every parameter of these is fixed, so the real sampler need not be troubled.
        self.study.sampler = RandomSampler()
        proposed = set(self._open)
        for position in self._worth_modelling(trials):
            trial = trials[position]
            key = self._problem.space.key(trial.values)
            self._positions[key] = position
            if key in proposed:
                continue
            params = {name: each.encode(trial.values[name]) for name, each in self._codings.items()}
            if trial.outcome is Outcome.PENDING:
                self.study.enqueue_trial(params)
                self._open.setdefault(key, []).append(self.study.ask(self.distributions))
            else:
                self.study.add_trial(
                    finished_trial(self._retell(trial), params, self.distributions)
                )
        self._trials_seen = len(trials)

    def _worth_modelling(self, trials: Sequence[Observation]) -> list[int]:
        """The positions of the new trials, or of the best and the latest if they are too many."""
        new = range(self._trials_seen, len(trials))
        told = [position for position in new if trials[position].outcome is not Outcome.IGNORED]
        most = self._problem.most_modelled
        if most is None or len(told) <= most:
            return told
        half = most // 2
        best = sorted(told[:-half], key=lambda position: self._problem.loss(trials[position]))
        return [*best[:half], *told[-half:]]

    def _tell_results(self, trials: Sequence[Observation]) -> None:
        for key in [key for key in self._open if key in self._positions]:
            trial = self._retell(trials[self._positions[key]])
            if trial.outcome in FINISHED:
                for asked in self._open.pop(key):
                    for name, excess in trial.excesses.items():
                        asked.set_constraint(name, excess)
                    self.study.tell(asked, trial.results or None, FINISHED[trial.outcome])
