"""Runs search methods against tuning tables, through Optuna's ask and tell."""

import math
import random
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Literal, NamedTuple

import optuna
from optuna.samplers import BaseSampler, GPSampler, TPESampler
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
    sampler: Literal["random", "tpe", "gp", "transfer"]
    history: Literal["none", "short", "complete"] = "none"
    failures_as_worst: bool = False
    told_limits: bool = False
    seeds: int = 9


METHODS = {
    "random": Method("random", seeds=101),
    "tpe": Method("tpe"),
    "tpe-worst": Method("tpe", failures_as_worst=True),
    "gp-worst": Method("gp", failures_as_worst=True, seeds=5),
    "cold": Method("transfer"),
    "cold-limits": Method("transfer", told_limits=True),
    "warm-20": Method("transfer", history="short"),
    "warm-complete": Method("transfer", history="complete"),
}


class Conditions(NamedTuple):
    noise: float = 0
    """The standard deviation of what a sampler is told, as a share of the true value."""
    parallel: int = 1
    """How many trials run at once. They end in the order in which they began."""


class Run(NamedTuple):
    trials: int
    reached: bool
    regrets: list[float]
    """At each of REGRET_CHECKPOINTS."""


class Tried(NamedTuple):
    configuration: Configuration
    measured: float | None
    seconds: float
    """The CPU time that it took to choose."""


class Replayer:
    """Replays the tasks of one family. A task's history is the family's other tasks."""

    def __init__(self, tasks: Sequence[Task], conditions: Conditions) -> None:
        self._tasks, self._conditions = tasks, conditions
        self._earlier: dict[tuple[str, int | None], optuna.Study] = {}

    def run(self, method: str, task: Task, seed: int) -> Run:
        """Stops once the tolerance is met and the last regret checkpoint has passed.

        A trial is judged by its true value, whatever the sampler was told.
        """
        budget = min(_BUDGET, task.grid_size)
        regrets, regret = [], 1.0
        for configuration, _, _ in islice(self._trials(METHODS[method], task, seed), budget):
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
                seconds[name] += [spent for _, _, spent in islice(trials, end)][-_TIMING_WINDOW:]
        return {name: 1000 * fmean(values) for name, values in seconds.items()}

    def _trials(
        self, method: Method, task: Task, seed: int, purpose: str = "search"
    ) -> Iterator[Tried]:
        own_seed = zlib.crc32(f"{purpose}/{task.family}/{task.name}/{seed}".encode())
        rng = random.Random(own_seed)
        if method.sampler == "random":
            order = rng.sample([*task.grid()], min(_BUDGET, task.grid_size))
            return (Tried(configuration, None, 0) for configuration in order)
        if method.sampler != "transfer":
            stock = TPESampler if method.sampler == "tpe" else GPSampler
            return self._ask_and_tell(stock(seed=own_seed), method, task, rng)
        others = [other for other in self._tasks if other is not task and method.history != "none"]
        history = [self._study(o, seed if method.history == "short" else None) for o in others]
        sampler = TransferSampler(task.search_space(by_position=False), history, own_seed)
        return self._ask_and_tell(sampler, method, task, rng)

    def _study(self, task: Task, seed: int | None) -> optuna.Study:
        """A short tpe-worst search of the task; without a seed, its whole grid."""
        if (task.name, seed) not in self._earlier:
            if seed is None:
                rng = random.Random(task.name)
                tried = (Tried(each, self._measure(task, each, rng), 0) for each in task.grid())
                trials = list(tried)
            else:
                search = self._trials(METHODS["tpe-worst"], task, seed, purpose="history")
                trials = list(islice(search, _SHORT_HISTORY))
            space = task.search_space(by_position=False)
            study = optuna.create_study(study_name=task.name, direction=task.direction)
            for configuration, value, _ in trials:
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

    def _measure(
        self, task: Task, configuration: Configuration, rng: random.Random
    ) -> float | None:
        value = task.objectives.get(configuration)
        return None if value is None else value * rng.gauss(1, self._conditions.noise)

    def _ask_and_tell(
        self, sampler: BaseSampler, method: Method, task: Task, rng: random.Random
    ) -> Iterator[Tried]:
        by_position = method.sampler != "transfer"
        space = task.search_space(by_position=by_position)
        study = optuna.create_study(sampler=sampler, direction=task.direction)
        running: deque[tuple[optuna.Trial, float]] = deque()
        while True:
            while len(running) < self._conditions.parallel:
                started = time.process_time()
                running.append((study.ask(space), time.process_time() - started))
            trial, spent = running.popleft()
            configuration = task.configuration(trial.params, by_position=by_position)
            if method.told_limits:
                for limit, excess in task.excesses.get(configuration, {}).items():
                    trial.set_constraint(limit, excess)
            value = self._measure(task, configuration, rng)
            if value is not None:
                study.tell(trial, value)
            elif method.failures_as_worst:
                study.tell(trial, math.inf if task.direction == "minimize" else -math.inf)
            else:
                study.tell(trial, state=TrialState.FAIL)
            yield Tried(configuration, value, spent)
