"""Optuna's tree-structured Parzen estimator, with failures ranked last."""

import math
from collections.abc import Iterator
from dataclasses import replace

from optuna.samplers import TPESampler

from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.samplers import Progress, Sampler
from trimtab_search.studies.codings import by_order
from trimtab_search.studies.live import LiveStudy

_STARTUP_TRIALS = 10


class Tpe(Sampler):
    # With None, Optuna models the parameters jointly unless there are several objectives.
    multivariate: bool | None = None

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._study = LiveStudy(problem, by_order, retell=_with_failure_ranked_last)

    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        sampler = TPESampler(
            seed=progress.rng.getrandbits(31),
            n_startup_trials=_STARTUP_TRIALS if self.problem.startup_trials is None else 0,
            multivariate=self.multivariate,
            constant_liar=True,
        )
        return self._study.proposals(sampler, progress.trials)


class IndependentTpe(Tpe):
    """Models each parameter by itself."""

    multivariate = False


def _with_failure_ranked_last(trial: Observation) -> Observation:
    """TPE ignores a failed trial, and ranks those that break limits by how far they do."""
    if trial.outcome is Outcome.FAILED:
        return replace(trial, outcome=Outcome.PRUNED, excesses={"failed": math.inf})
    return trial
