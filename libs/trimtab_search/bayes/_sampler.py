"""The search behind Optuna's sampler interface."""

import math
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._candidates import Candidates, Taken
from trimtab_search.bayes._history import History
from trimtab_search.bayes._results import Result, Results, read_result
from trimtab_search.bayes._space import Rule, Space
from trimtab_search.bayes._surrogate import Kernels, Priors, Surrogate, fit_kernels
from trimtab_search.threads import single_threaded

_UNFINISHED = (TrialState.RUNNING, TrialState.WAITING)
# How much chance there is in the first choice. It fades as results come in.
_CHANCE = 0.4
_CANDIDATES_PER_AXIS = 25
_MOST_CANDIDATES = 175


class TransferSampler(BaseSampler):
    """An Optuna sampler that starts from earlier studies and learns from failed trials.

    It suggests no configuration twice, running and enqueued ones included, until a finite space is
    spent. A suggestion depends only on the arguments, the study's trials and the trial's number,
    so a new sampler continues a rebuilt study as the old one would have. It is thread-safe.

    Args:
        search_space: The distribution of each parameter. Choices that are all numbers count as
            ordered. Any other parameter that a trial asks for is drawn at random.
        history: Earlier studies, read once and never changed. Parameters are matched by name;
            their ranges, the direction and the scale of the values may all differ.
        seed: Makes the suggestions repeatable.
        allowed: Says whether a configuration may be tried. One that it excludes is suggested
            only when no other untried one can be found.
    """

    def __init__(
        self,
        search_space: Mapping[str, BaseDistribution],
        history: Iterable[Study] = (),
        seed: int | None = None,
        *,
        allowed: Rule | None = None,
    ) -> None:
        self._distributions = _checked_search_space(search_space)
        self._entropy = _checked_seed(seed)
        self._space = Space(self._distributions, allowed)
        self._history = History(_checked_history(history), self._space)
        self._priors = Priors(self._space, self._history)
        self._batch = min(_CANDIDATES_PER_AXIS * len(self._space.axes), _MOST_CANDIDATES)
        self._lock = threading.Lock()
        # Optuna stores a suggestion one parameter at a time, so for a while only we know all of it.
        self._promised: dict[tuple[str, int], Floats] = {}
        self._read: dict[int, tuple[FrozenTrial, Result]] = {}
        self._fitted: tuple[tuple[bytes, ...], Kernels] | None = None

    def history_weights(self, study: Study) -> dict[str, float]:
        """The earlier studies in use, by name, and how far the search now follows each.

        The weights start equal, with a sum of one, and move with the results of `study`. A weight
        near or below zero marks a study that has proved useless or misleading. A study with
        nothing to teach about this space is left out.
        """
        if not isinstance(study, Study):
            raise TypeError(f"study: got {type(study).__name__}; pass the Study being searched")
        if not self._history:
            return {}
        with self._lock, single_threaded():
            results = self._results(study, study.get_trials(deepcopy=False))
            each = self._surrogate(results, results.points[:0], None).history_weights()
        weights = dict.fromkeys(self._history.names, 0.0)
        for name, weight in zip(self._history.names, each, strict=True):
            weights[name] += float(weight)
        return weights

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return dict(self._distributions)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        # Each trial has a random stream of its own, so there is nothing for Optuna to reseed.
        rng = np.random.default_rng([self._entropy, trial.number])
        with self._lock, single_threaded():
            # HyperbandPruner passes a subclass whose own method hides the other brackets.
            trials = Study.get_trials(study, deepcopy=False)
            fixed = np.array(self._space.encode(_settled_params(trial)))
            pending = self._pending(study, trials, trial.number)
            point = self._propose(self._results(study, trials), pending, fixed, rng)
            self._promised[study.study_name, trial.number] = point
        params = self._space.decode(self._space.nearest(point[None], rng)[0])
        return {name: value for name, value in params.items() if name in search_space}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        stream = [self._entropy, trial.number, zlib.crc32(param_name.encode())]
        sampler = RandomSampler(seed=int(np.random.SeedSequence(stream).generate_state(1)[0]))
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._promised.pop((study.study_name, trial.number), None)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None, "_promised": dict(self._promised), "_read": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def _propose(
        self, results: Results, pending: Floats, fixed: Floats, rng: np.random.Generator
    ) -> Floats:
        """The next point. `fixed` is a point with NaN for each parameter that is free."""
        candidates = Candidates(self._space, Taken(results, pending), fixed, self._batch, rng)
        # Each trial aims at another part of the Pareto front.
        objectives = results.gains.shape[1]
        preference = rng.dirichlet(np.ones(objectives)) if objectives > 1 else None
        surrogate = self._surrogate(results, pending, preference)
        chance = 0 if self._history else _CHANCE / (1 + len(results)) ** 2
        return candidates.best(
            lambda points: surrogate.promise(points) + rng.gumbel(0, chance, len(points)),
            [surrogate.leaders, self._history.leaders],
        )

    def _surrogate(self, results: Results, pending: Floats, preference: Floats | None) -> Surrogate:
        basis = results[: _last_refit(len(results))]
        key = (basis.points.tobytes(), basis.gains.tobytes(), basis.constraints.tobytes())
        if self._fitted is None or self._fitted[0] != key:
            self._fitted = key, fit_kernels(self._priors, basis)
        return Surrogate(self._priors, self._fitted[1], results, pending, preference)

    def _results(self, study: Study, trials: Sequence[FrozenTrial]) -> Results:
        directions, rows = study.directions, []
        for trial in trials:
            known = self._read.get(trial.number)
            if known is None or known[0] is not trial:
                if not trial.state.is_finished():
                    continue
                known = trial, read_result(trial, self._space, directions)
                self._read[trial.number] = known
            rows.append(known[1])
        return Results.collect(rows, len(self._space.axes), len(directions))

    def _pending(self, study: Study, trials: Sequence[FrozenTrial], asking: int) -> Floats:
        points = []
        for trial in trials:
            if trial.state in _UNFINISHED and trial.number != asking:
                settled = np.array(self._space.encode(_settled_params(trial)))
                promised = self._promised.get((study.study_name, trial.number), math.nan)
                point = np.where(np.isnan(settled), promised, settled)
                if not np.isnan(point).all():
                    points.append(point)
        return np.array(points).reshape(-1, len(self._space.axes))


def _last_refit(count: int) -> int:
    """How many of the first `count` results the kernels are fitted to.

    Fitting is the costly part, so it is repeated only when a study has grown by about a sixth. The
    schedule is fixed, so that a new sampler arrives at the same kernels as one that saw it grow.
    """
    refit = 0
    while (following := refit + 1 + refit // 6) <= count:
        refit = following
    return refit


def _settled_params(trial: FrozenTrial) -> dict[str, Any]:
    """The values that a trial has taken or was enqueued with."""
    return {**trial.system_attrs.get("fixed_params", {}), **trial.params}


def _checked_search_space(search_space: object) -> dict[str, BaseDistribution]:
    example = "{'threads': IntDistribution(1, 8)}"
    if not isinstance(search_space, Mapping):
        raise TypeError(
            f"search_space: got {type(search_space).__name__}; pass a mapping such as {example}"
        )
    if not search_space:
        raise ValueError(f"search_space: it is empty; name a parameter, as in {example}")
    for name in search_space:
        if not isinstance(name, str):
            raise TypeError(f"search_space: the name {name!r} is not text; use a string")
    return dict(search_space)


def _checked_history(history: object) -> list[Study]:
    if isinstance(history, str) or not isinstance(history, Iterable):
        raise TypeError(f"history: got {type(history).__name__}; pass a list of Optuna studies")
    studies = list(history)
    for index, study in enumerate(studies):
        if not isinstance(study, Study):
            raise TypeError(
                f"history[{index}]: got {type(study).__name__}; pass a Study, as returned by "
                "optuna.create_study or optuna.load_study"
            )
    return studies


def _checked_seed(seed: object) -> int:
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"seed: {seed!r} is not an integer; pass one, or None for a random seed")
    if int(seed) < 0:
        raise ValueError(f"seed: {seed} is negative; pass 0 or more, or None for a random seed")
    return int(seed)
