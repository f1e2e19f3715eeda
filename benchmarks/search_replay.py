"""Runs search methods against tuning tables, through Optuna's ask and tell."""

import math
import random
import time
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Literal, NamedTuple

import optuna
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import TrialState

from benchmarks.tuning_tables import Configuration, Task
from trimtab_optimizer import TransferSampler

REGRET_CHECKPOINTS = (10, 20)
TIMED_TRIALS = 100
_BUDGET = 100
_TOLERANCE = 0.05
_SHORT_HISTORY = 20
_TIMING_WINDOW = 20


class Method(NamedTuple):
    sampler: Literal["random", "tpe", "transfer"]
    history: Literal["none", "short", "complete"] = "none"
    failures_as_worst: bool = False
    told_limits: bool = False
    seeds: int = 9


METHODS = {
    "random": Method("random", seeds=101),
    "tpe": Method("tpe"),
    "tpe-worst": Method("tpe", failures_as_worst=True),
    "cold": Method("transfer"),
    "cold-limits": Method("transfer", told_limits=True),
    "warm-20": Method("transfer", history="short"),
    "warm-complete": Method("transfer", history="complete"),
}


class Run(NamedTuple):
    trials: int
    reached: bool
    regrets: list[float]
    """At each of REGRET_CHECKPOINTS."""


class Replayer:
    """Replays the tasks of one family. A task's history is the family's other tasks."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self._earlier: dict[tuple[str, int | None], optuna.Study] = {}

    def run(self, method: str, task: Task, seed: int) -> Run:
        """Stops once the tolerance is met and the last regret checkpoint has passed."""
        budget = min(_BUDGET, task.grid_size)
        regrets, regret = [], 1.0
        for configuration, _ in islice(self._trials(METHODS[method], task, seed), budget):
            regret = min(regret, task.regret(configuration))
            regrets.append(regret)
            if regret == 0 or (regret <= _TOLERANCE and len(regrets) >= max(REGRET_CHECKPOINTS)):
                break
        misses = sum(value > _TOLERANCE for value in regrets)
        checkpoints = [regrets[:trials][-1] for trials in REGRET_CHECKPOINTS]
        return Run(min(misses + 1, budget), regret <= _TOLERANCE, checkpoints)

    def suggestion_ms(self, methods: Sequence[str], seed: int) -> dict[str, float]:
        """The mean CPU time of `ask` over a window of trials long enough to include a refit.

        The methods take turns on each task, so that other load weighs on all of them alike.
        """
        timed = ["tpe-worst", *(name for name in methods if METHODS[name].sampler == "transfer")]
        seconds: dict[str, list[float]] = {name: [] for name in timed}
        for task in self._tasks:
            # Past the end of a grid there is nothing to choose, which would flatter the sampler.
            end = min(TIMED_TRIALS + _TIMING_WINDOW // 2, task.grid_size)
            for name in timed:
                trials = self._trials(METHODS[name], task, seed)
                seconds[name] += [spent for _, spent in islice(trials, end)][-_TIMING_WINDOW:]
        return {name: 1000 * fmean(values) for name, values in seconds.items()}

    def _trials(
        self, method: Method, task: Task, seed: int, purpose: str = "search"
    ) -> Iterator[tuple[Configuration, float]]:
        """Each configuration that the method tries, and the CPU seconds it took to choose."""
        own_seed = zlib.crc32(f"{purpose}/{task.family}/{task.name}/{seed}".encode())
        if method.sampler == "random":
            order = random.Random(own_seed).sample([*task.grid()], min(_BUDGET, task.grid_size))
            return ((configuration, 0.0) for configuration in order)
        if method.sampler == "tpe":
            return _ask_and_tell(TPESampler(seed=own_seed), method, task)
        others = [other for other in self._tasks if other is not task and method.history != "none"]
        history = [self._study(o, seed if method.history == "short" else None) for o in others]
        sampler = TransferSampler(task.search_space(by_position=False), history, own_seed)
        return _ask_and_tell(sampler, method, task)

    def _study(self, task: Task, seed: int | None) -> optuna.Study:
        """A short tpe-worst search of the task; without a seed, its whole grid."""
        if (task.name, seed) not in self._earlier:
            tried = task.grid()
            if seed is not None:
                trials = self._trials(METHODS["tpe-worst"], task, seed, purpose="history")
                tried = (configuration for configuration, _ in islice(trials, _SHORT_HISTORY))
            space = task.search_space(by_position=False)
            study = optuna.create_study(study_name=task.name, direction=task.direction)
            for configuration in tried:
                value = task.objectives.get(configuration)
                study.add_trial(
                    optuna.trial.create_trial(
                        state=TrialState.FAIL if value is None else TrialState.COMPLETE,
                        value=value,
                        params=dict(zip(space, configuration, strict=True)),
                        distributions=space,
                    )
                )
            self._earlier[task.name, seed] = study
        return self._earlier[task.name, seed]


def _ask_and_tell(
    sampler: BaseSampler, method: Method, task: Task
) -> Iterator[tuple[Configuration, float]]:
    by_position = method.sampler == "tpe"
    space = task.search_space(by_position=by_position)
    study = optuna.create_study(sampler=sampler, direction=task.direction)
    while True:
        started = time.process_time()
        trial = study.ask(space)
        spent = time.process_time() - started
        configuration = task.configuration(trial.params, by_position=by_position)
        if method.told_limits:
            for limit, excess in task.excesses.get(configuration, {}).items():
                trial.set_constraint(limit, excess)
        if configuration in task.objectives:
            study.tell(trial, task.objectives[configuration])
        elif method.failures_as_worst:
            study.tell(trial, math.inf if task.direction == "minimize" else -math.inf)
        else:
            study.tell(trial, state=TrialState.FAIL)
        yield configuration, spent
