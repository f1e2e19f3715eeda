"""Asks one of Optuna's samplers for the next configuration. Slow: keep it off the event loop."""

import random
from collections.abc import Sequence

import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, QMCSampler, TPESampler
from optuna.trial import TrialState

from trimtab_experiments.ranking import as_searched, gains
from trimtab_experiments.states import PENDING, SUCCEEDED
from trimtab_search.studies.codings import Axis, directions, outcome, study_of
from trimtab_optimizer.tuning.decisions.warm_start import Earlier
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.algorithms import BAYESIAN
from trimtab_search.bayes import TransferSampler
from trimtab_search.space import Choices, Key, Space

# Optuna's own samplers repeat themselves. After this many repeats, chance chooses.
_ASKS = 8
# These keep their place in a sequence in the study, where results alone cannot put it back.
_SEQUENTIAL = ("cmaes", "sobol")


class Sampling:
    """Keeps a study in step with the trials. For one thread at a time."""

    def __init__(self, spec: ExperimentSpec, space: Space, history: Sequence[Earlier]) -> None:
        self._spec = spec
        self._space = space
        self._axes = {
            name: Axis(dimension, by_index=_wants_index(spec.algorithm, dimension))
            for name, dimension in space.dimensions.items()
        }
        self._distributions = {name: axis.distribution for name, axis in self._axes.items()}
        self._sampler = self._new_sampler(history)
        self._study = optuna.create_study(directions=directions(spec), sampler=self._sampler)
        self._open: dict[Key, optuna.Trial] = {}
        self._known: set[Key] = set()
        # Of the first trial with each configuration.
        self._positions: dict[Key, int] = {}
        # So many of the first trials have nothing more to tell the study.
        self._settled = 0
        # Optuna's own samplers learn of a failure only as a value, and that must be a poor one.
        self._worst: tuple[float, ...] | None = None

    def retrace(self, trials: Sequence[Trial]) -> None:
        """Bring a new sampler to where an earlier one was, by asking again what that was asked."""
        if self._spec.algorithm not in _SEQUENTIAL:
            return
        for position in range(bool(self._spec.baseline), len(trials)):
            known = list(trials[:position])
            for number in trials[position].chosen_without:
                known[number - 1] = Trial(state=PENDING, values=known[number - 1].values)
            values = self._ask(known)
            if values and values != trials[position].values:
                # The trial was not the sampler's choice, which is thus still to be tried.
                self._known.remove(key := self._space.key(values))
                self._study.tell(self._open.pop(key), state=TrialState.FAIL)

    def suggest(self, trials: Sequence[Trial], rng: random.Random) -> dict[str, str] | None:
        return self._ask(trials) or self._space.draw_new(rng, self._known)

    def weights(self) -> dict[str, float]:
        """How far the search follows each earlier experiment that it has a use for."""
        if isinstance(self._sampler, TransferSampler):
            return self._sampler.history_weights(self._study)
        return {}

    def _ask(self, trials: Sequence[Trial]) -> dict[str, str] | None:
        self._catch_up(trials)
        for _ in range(_ASKS):
            asked = self._study.ask(self._distributions)
            values = {name: axis.decode(asked.params[name]) for name, axis in self._axes.items()}
            key = self._space.key(values)
            if key not in self._known:
                self._known.add(key)
                self._open[key] = asked
                return values
            if key not in self._positions or not self._tell(asked, trials[self._positions[key]]):
                self._study.tell(asked, state=TrialState.FAIL)
        return None

    def _catch_up(self, trials: Sequence[Trial]) -> None:
        unsettled = [as_searched(self._spec, trial) for trial in trials[self._settled :]]
        if measured := [gains(self._spec, t) for t in unsettled if t.state == SUCCEEDED]:
            self._worst = tuple(map(min, zip(self._worst or measured[0], *measured, strict=True)))
        for position, trial in enumerate(unsettled, self._settled):
            key = self._space.key(trial.values)
            self._positions.setdefault(key, position)
            if key not in self._known:
                self._known.add(key)
                if self._space.holds(trial.values):
                    params = {n: axis.encode(trial.values[n]) for n, axis in self._axes.items()}
                    self._study.enqueue_trial(params)
                    self._open[key] = self._ask_enqueued()
            if key in self._open and self._tell(self._open[key], trial):
                del self._open[key]
            if position == self._settled and key not in self._open:
                self._settled += 1

    def _ask_enqueued(self) -> optuna.Trial:
        """Every parameter is fixed, so the real sampler need not be troubled."""
        self._study.sampler = optuna.samplers.RandomSampler()
        try:
            return self._study.ask(self._distributions)
        finally:
            self._study.sampler = self._sampler

    def _tell(self, asked: optuna.Trial, trial: Trial) -> bool:
        if (found := outcome(self._spec, as_searched(self._spec, trial))) is None:
            return False
        state, values, constraints = found
        if self._spec.algorithm != BAYESIAN:
            is_usable = state == TrialState.COMPLETE and not trial.broken_limits
            constraints = (
                {"unusable": float(not is_usable)} if self._spec.algorithm == "tpe" else {}
            )
            if self._worst and (
                values is None or (not is_usable and self._spec.algorithm != "tpe")
            ):
                signs = [1 if objective.maximize else -1 for objective in self._spec.objectives]
                values = [sign * gain for sign, gain in zip(signs, self._worst, strict=True)]
                state = TrialState.COMPLETE
        for name, value in constraints.items():
            asked.set_constraint(name, value)
        self._study.tell(asked, values, state)
        return True

    def _new_sampler(self, history: Sequence[Earlier]) -> BaseSampler:
        seed = self._spec.seed
        if self._spec.algorithm == "tpe":
            return TPESampler(seed=seed)
        if self._spec.algorithm == "cmaes":
            return CmaEsSampler(seed=seed, with_margin=True, warn_independent_sampling=False)
        if self._spec.algorithm == "sobol":
            return QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
        numeric = {
            name: not isinstance(dimension, Choices) or bool(dimension.by_magnitude)
            for name, dimension in self._space.dimensions.items()
        }
        studies = [study_of(each.name, each.spec, each.trials, numeric) for each in history]
        return TransferSampler(self._distributions, studies, seed)


def _wants_index(algorithm: str, dimension: object) -> bool:
    """Optuna's own samplers see no order in choices, and two of them take only numbers."""
    if algorithm == BAYESIAN or not isinstance(dimension, Choices):
        return False
    return algorithm != "tpe" or bool(dimension.by_magnitude)
