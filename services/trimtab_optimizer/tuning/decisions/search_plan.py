"""The engine's plan for a search: try configurations, then choose and measure the best."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from trimtab_core.terms import switches
from trimtab_experiments import ranking, states
from trimtab_experiments.spec import most_at_once, space_of, spec_of
from trimtab_experiments.states import Ending
from trimtab_experiments.workload import Workload
from trimtab_optimizer.engine.plan import Announcement, Reader
from trimtab_optimizer.tuning.decisions import (
    commands,
    confirmation,
    endings,
    fronts,
    hopeless,
    prices,
    verdicts,
)
from trimtab_optimizer.tuning.decisions.metrics import MedianStopper, MetricReader, SearchUnits
from trimtab_optimizer.tuning.decisions.sampling import Sampling
from trimtab_optimizer.tuning.decisions.warm_start import Earlier
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment, Trial
from trimtab_search.algorithms import BAYESIAN
from trimtab_search.space import Space

# One thread for all searches: more would only take cores from the trials.
_SEARCH_THREAD = ThreadPoolExecutor(1, "search")


class SearchPlan:
    def __init__(
        self, caller: Caller, history_for: Callable[[Experiment], Awaitable[list[Earlier]]]
    ) -> None:
        self._caller = caller
        self._history_for = history_for
        self._known_space: Space | None = None
        self._units: SearchUnits | None = None
        self._sampling: Sampling | None = None
        # The engine's own list, as last given, by which `assess` tells a trial that cannot win.
        self._trials: Sequence[Trial] = ()

    def seconds_to_wait(self, experiment: Experiment, trials: Sequence[Trial]) -> float:
        return 0

    async def next_trial(self, experiment: Experiment, trials: Sequence[Trial]) -> Trial | None:
        spec = spec_of(experiment)
        space, known, self._trials = self._space(experiment), list(trials), trials
        if confirmation.has_begun(known):
            # Its runs are made one at a time, and its end is awaited even if a goal is then missed.
            if any(map(states.is_under_way, known)):
                return None
            if again := confirmation.next_run(spec, space, known):
                return again
        is_over = endings.reason_to_stop_searching(spec, space, known, experiment.seconds)
        values = None if is_over else await self._next_values(experiment, known)
        if values is not None:
            ordered = {parameter.name: values[parameter.name] for parameter in spec.parameters}
            trial = states.new_trial(experiment, len(known) + 1, ordered, spec.repeats)
            trial.chosen_without = [each.number for each in known if not each.ended_at]
            return trial
        if any(map(states.is_under_way, known)):
            return None
        return confirmation.next_run(spec, space, known)

    def workload(self, experiment: Experiment, trial: Trial) -> Workload:
        if (spec := spec_of(experiment)).price:
            # A configuration that has no price fails before it has cost anything.
            prices.price_of(spec, trial.values)
        workload = commands.workload_for(
            experiment,
            trial.name,
            trial.values,
            self._caller,
            may_be_cut=hopeless.may_be_cut(spec, trial),
        )
        return replace(workload, parallel=1) if trial.stage else workload

    def reader(self, experiment: Experiment, trial: Trial, trials: Sequence[Trial]) -> Reader:
        spec = spec_of(experiment)
        self._units, self._trials = self._units or SearchUnits(spec, trials), trials
        cutoff = hopeless.cutoff(spec, trial, trials)
        if not spec.early_stopping or trial.runs:
            return MetricReader(spec, trial, self._units, cutoff=cutoff)
        is_baseline = bool(spec.baseline) and trial.number == 1
        stopper = MedianStopper(spec.objectives[0], trial, () if is_baseline else trials)
        return MetricReader(spec, trial, self._units, stopper, cutoff)

    def assess(self, experiment: Experiment, trial: Trial) -> None:
        spec, run = spec_of(experiment), trial.runs[-1]
        run.stage, run.round = trial.stage, trial.round
        run.in_parallel = not trial.stage and most_at_once(spec) > 1
        ranking.assess(spec, trial, ranking.counted_runs(trial))
        if hopeless.needs_no_more_repeats(spec, trial, self._trials):
            trial.planned_runs = len(trial.runs)
            trial.notes.append(hopeless.FEWER_REPEATS)

    async def conclude(
        self, experiment: Experiment, trial: Trial, ending: Ending, reader: Reader | None
    ) -> tuple[Ending, Sequence[Announcement]]:
        return ending, ()

    def summarize(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        spec = spec_of(experiment)
        best = experiment.best = confirmation.best_of(spec, trials)
        experiment.confirmation = verdicts.confirmation_of(spec, best, trials) if best else None
        experiment.gain = verdicts.gain_of(spec, best, trials) if best and spec.baseline else None
        directory = self._caller.directory.decode(errors="replace")
        experiment.reproduce = experiment.deploy = experiment.load_command = ""
        if best and spec.command and spec.command.server:
            experiment.deploy, experiment.load_command = commands.serving_lines(
                spec, best, directory
            )
            experiment.reproduce = experiment.deploy
        elif best and spec.command:
            on_off = switches(spec.parameters)
            experiment.reproduce = commands.shell_line(spec.command, best, directory, on_off)
        experiment.front = fronts.front_of(spec, best, trials)
        experiment.cost = prices.cost_of(spec, best, trials) if best and spec.price else None
        if len(spec.objectives) > 1:
            front = [*([best] if best else []), *ranking.pareto_front(spec, trials)]
            experiment.pareto_front = list(dict.fromkeys(trial.name for trial in front))
        if self._sampling and self._sampling.warm_start is not None:
            experiment.warm_start = self._sampling.warm_start

    def reason_to_abort(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending | None:
        return endings.reason_to_abort(spec_of(experiment), trials)

    def ending(self, experiment: Experiment, trials: Sequence[Trial]) -> Ending:
        space = self._space(experiment)
        return endings.ending_of(spec_of(experiment), space, trials, experiment.seconds)

    def announce_end(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        return None

    def _space(self, experiment: Experiment) -> Space:
        self._known_space = self._known_space or space_of(spec_of(experiment))
        return self._known_space

    async def _next_values(
        self, experiment: Experiment, trials: list[Trial]
    ) -> dict[str, str] | None:
        spec = spec_of(experiment)
        if spec.baseline and not trials:
            return spec.baseline
        if self._sampling is None:
            is_warm = spec.algorithm == BAYESIAN and not spec.cold_start
            history = await self._history_for(experiment) if is_warm else []
            self._sampling = Sampling(experiment, self._space(experiment), history)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_SEARCH_THREAD, self._sampling.suggest, trials)
