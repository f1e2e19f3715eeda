"""The default algorithm: `TransferSampler`, started from the problem's earlier searches."""

from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution

from trimtab_search.bayes import TransferSampler
from trimtab_search.problem import EarlierSearch, Problem
from trimtab_search.samplers import Progress, Sampler
from trimtab_search.space import Choices, Dimension, Space, magnitude
from trimtab_search.studies import FINISHED, finished_trial, new_study
from trimtab_search.studies.codings import Coding, by_order, by_value
from trimtab_search.studies.live import LiveStudy

# Optuna looks for a choice by walking through all of them.
_LONGEST_NUMERIC_LIST = 1000


class Bayesian(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # Earlier searches are matched by value.
        self._study = LiveStudy(problem, by_value if problem.earlier else _by_value_unless_long)
        history = [_study_of(earlier, self.space) for earlier in problem.earlier]
        # With the same trials and the same seed, it would propose the hidden ones again.
        seed = None if problem.seed is None else problem.seed + problem.hidden
        allowed = self._allows if self.space.rules else None
        self._sampler = TransferSampler(self._study.distributions, history, seed, allowed=allowed)

    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        return self._study.proposals(self._sampler, progress.trials)

    def history_weights(self) -> dict[str, float]:
        return self._sampler.history_weights(self._study.study)

    def _allows(self, params: Mapping[str, Any]) -> bool:
        return self.space.allows(self._study.decode(params))


def _by_value_unless_long(dimension: Dimension) -> Coding:
    is_long = isinstance(dimension, Choices) and dimension.size > _LONGEST_NUMERIC_LIST
    return by_order(dimension) if is_long else by_value(dimension)


def _study_of(earlier: EarlierSearch, space: Space) -> optuna.Study:
    """The earlier search's finished trials, with those of their parameters that the space has."""

    def encode(name: str, text: str) -> str | float:
        number = magnitude(text) if space.dimensions[name].is_ordered else None
        return text if number is None else number

    study = new_study(earlier.maximize, earlier.name)
    for trial in earlier.trials:
        if trial.outcome in FINISHED:
            params = {
                n: encode(n, text) for n, text in trial.values.items() if n in space.dimensions
            }
            # `TransferSampler` reads only the values, so each gets a distribution of just itself.
            distributions = {
                name: CategoricalDistribution([x])
                if isinstance(x, str)
                else FloatDistribution(x, x)
                for name, x in params.items()
            }
            study.add_trial(finished_trial(trial, params, distributions))
    return study
