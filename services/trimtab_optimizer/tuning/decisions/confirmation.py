"""What follows a search: a run-off chooses the winner, and final runs measure it.

The best of many noisy results is mostly the luckiest. So the runs that chose the winner neither
give its figures nor test it against the baseline, and its final runs have no say in the choice.
A round is one such confirmation. Its number is the count of trials, so a resume starts another.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trimtab_core.terms import watched_metrics
from trimtab_experiments import ranking
from trimtab_experiments.states import Stage, State
from trimtab_optimizer.tuning.decisions import leaders
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Measurement, Trial
from trimtab_search.space import Space
from trimtab_search.statistics import difference_interval

# While a leader stands, a run-off takes no more trials than these: for a figure that beats the
# leader's, and for what more cores might change.
_MOST_LEADERS = 5
_MOST_RIVALS = 12
# This many more pairs of final runs are made unless the difference is beyond doubt at this level.
# It is so strict that looking early adds under 0.1% to the 2.5% of false gains.
_FURTHER_FINALS = 3
_BEYOND_DOUBT = 0.999
# A run's time is estimated from the latest trials, with a margin and the time to start it.
_TIMED_TRIALS, _TIME_MARGIN, _START_SECONDS = 20, 1.25, 0.2


def has_begun(trials: Sequence[Trial]) -> bool:
    return any(trial.round == len(trials) for trial in trials)


def is_called_for(spec: ExperimentSpec, trials: Sequence[Trial]) -> bool:
    """Whether the best result may be lucky: it beat others, met a goal or shared the machine."""
    measured = [trial for trial in trials if trial.state == State.SUCCEEDED or trial.stage]
    return len(measured) > 1 or spec.goal is not None or leaders.ran_in_parallel(measured)


def next_run(spec: ExperimentSpec, space: Space, trials: Sequence[Trial]) -> Trial | None:
    """A copy of the trial that is to run once more, or None if the round is over."""
    if not (spec.confirmations and is_called_for(spec, trials)):
        return None
    stage, due = Stage.RUNOFF, next(_due_in_runoff(spec, space, trials), None)
    if due is None:
        stage, due = Stage.FINAL, _due_in_final(spec, trials)
    if due is None:
        return None
    trial = trials[due.number - 1]
    return replace(trial, planned_runs=len(trial.runs) + 1, stage=stage, round=len(trials))


def best_of(spec: ExperimentSpec, trials: Sequence[Trial]) -> Trial | None:
    order = standing(spec, trials) if has_begun(trials) else []
    usable = [trial for each in order if not (trial := trials[each.number - 1]).broken_limits]
    if not usable:
        return next(iter(ranking.ranked(spec, trials)), None)
    baseline = _baseline_beside(spec, usable[0], trials)
    if baseline and not baseline.broken_limits and is_confirmed(spec, usable[0], trials):
        own, other = (final_scores(spec, trial, trials) for trial in (usable[0], baseline))
        if difference_interval(own, other)[1] < 0:
            return baseline
    return usable[0]


def standing(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The leaders that can still win, best first, with the figures of the runs that choose."""

    def has_fallen(trial: Trial) -> bool:
        finals = ranking.final_runs(trial, len(trials))
        return bool(trial.broken_limits) and _are_enough(spec, trial, finals)

    contenders = [t for t in _contenders(spec, trials) if not has_fallen(trials[t.number - 1])]
    return ranking.ranked(spec, contenders)


def is_confirmed(spec: ExperimentSpec, winner: Trial, trials: Sequence[Trial]) -> bool:
    """Whether the winner, and the baseline beside it, have had all their final runs."""
    baseline = _baseline_beside(spec, winner, trials)
    finalists = [winner, baseline] if baseline else [winner]
    scores = [final_scores(spec, trial, trials) for trial in finalists]
    count, least = min(map(len, scores)), _least_finals(spec)
    # A metric with few values repeats itself by chance, but hardly in all of these at once.
    firsts = standing(spec, trials)[: leaders.LEADERS]
    checked = [*finalists, *(trials[t.number - 1] for t in firsts)]
    if count and all(_is_steady(spec, trial.runs) for trial in checked):
        return True
    if count < least or not baseline:
        return count >= least
    if count >= least + _FURTHER_FINALS:
        return True
    low, high = difference_interval(scores[0], scores[1], _BEYOND_DOUBT)
    return len(scores[0]) == len(scores[1]) and (low > 0 or high < 0 or low == high)


def final_scores(spec: ExperimentSpec, trial: Trial, trials: Sequence[Trial]) -> list[float]:
    return scores_of(spec, ranking.final_runs(trial, len(trials)))


def scores_of(spec: ExperimentSpec, runs: Sequence[Measurement]) -> list[float]:
    """The first objective, signed so that more is better."""
    objective = spec.objectives[0]
    return [run.metrics[objective.metric] * (1 if objective.maximize else -1) for run in runs]


def seconds_needed(spec: ExperimentSpec, trials: Sequence[Trial]) -> float:
    """About how long one more trial and a round would take."""
    timed = [trial.runs[0].seconds for trial in trials[-_TIMED_TRIALS:] if trial.runs]
    if not spec.confirmations or len(timed) < 2:
        return 0
    finals = 2 * (_least_finals(spec) + _FURTHER_FINALS) if spec.baseline else _least_finals(spec)
    runs = spec.warmups + spec.repeats + _MOST_LEADERS * spec.confirmations + finals
    each = statistics.mean(timed) + _server_start_seconds(spec, trials)
    return runs * (each * _TIME_MARGIN + _START_SECONDS)


def _server_start_seconds(spec: ExperimentSpec, trials: Sequence[Trial]) -> float:
    """A trial is pending until its server is ready, which may take longer than its load."""
    waits = [
        (trial.started_at - trial.created_at).total_seconds()
        for trial in trials[-_TIMED_TRIALS:]
        if trial.started_at and trial.created_at and trial.runs and not trial.runs[0].server_reused
    ]
    return statistics.median(waits) if waits and spec.command and spec.command.server else 0


def _due_in_runoff(spec: ExperimentSpec, space: Space, trials: Sequence[Trial]) -> Iterator[Trial]:
    """The trials that need another run in the run-off, the most urgent first."""
    searched = ranking.searched(spec, trials)
    contenders, order = _contenders(spec, trials), standing(spec, trials)
    entered = {trial.number for trial in contenders}
    entries = sum(trial.round == len(trials) and trial.number in entered for trial in trials)
    # A leader that failed in the run-off keeps its place among the first, and is not replaced.
    seen = [ranking.as_searched(spec, t) for t in trials if t.state == State.SUCCEEDED or t.stage]
    firsts = [t for t in leaders.first_leaders(spec, seen) if t.number not in entered]
    yield from (trial for trial in firsts if trials[trial.number - 1].state == State.SUCCEEDED)
    if order and entries < _MOST_RIVALS:
        rivals = leaders.rivals_with_more_cores(spec, space, order[0], searched)
        yield from (trial for trial in rivals if trial.number not in entered)
    # After a search in parallel there are many leaders, and one run alone sorts most of them out.
    going_on = order[: leaders.LEADERS] if leaders.ran_in_parallel(searched) else contenders
    made = {trial.number: sum(bool(run.stage) for run in trial.runs) for trial in going_on}
    for trial in sorted(going_on, key=lambda each: made[each.number]):
        is_steady = _is_steady(spec, trials[trial.number - 1].runs)
        if made[trial.number] < (spec.confirmations or 0) and not is_steady:
            yield trial
    for trial in ranking.ranked(spec, [t for t in searched if t.number not in entered])[:1]:
        if not order or (
            entries < _MOST_LEADERS and ranking.gains(spec, trial) > ranking.gains(spec, order[0])
        ):
            yield trial


def _due_in_final(spec: ExperimentSpec, trials: Sequence[Trial]) -> Trial | None:
    if not (order := standing(spec, trials)):
        return None
    winner = trials[order[0].number - 1]
    if is_confirmed(spec, winner, trials):
        return None
    if not (baseline := _baseline_beside(spec, winner, trials)):
        return winner
    own, other = (len(ranking.final_runs(trial, len(trials))) for trial in (winner, baseline))
    # They take turns to go first, so that a machine that drifts favours neither.
    return winner if own < other or (own == other and own % 2 == 0) else baseline


def _contenders(spec: ExperimentSpec, trials: Sequence[Trial]) -> list[Trial]:
    """The trials that have been in a run-off, judged by all but this round's final runs."""
    found = []
    for trial in trials:
        if trial.stage and trial.state == State.SUCCEEDED:
            runs = [
                run for run in trial.runs if (run.stage, run.round) != (Stage.FINAL, len(trials))
            ]
            if any(run.stage == Stage.RUNOFF for run in runs):
                judged = ranking.judged_by(spec, trial, ranking.preferably_alone(runs))
                # By the median, so that the one freak run that made it a leader cannot carry it.
                for name in (objective.metric for objective in spec.objectives):
                    judged.metrics[name] = statistics.median(r.metrics[name] for r in judged.runs)
                found.append(judged)
    return found


def _baseline_beside(spec: ExperimentSpec, winner: Trial, trials: Sequence[Trial]) -> Trial | None:
    is_another = spec.baseline and winner.number > 1 and trials[0].state == State.SUCCEEDED
    return trials[0] if is_another else None


def _least_finals(spec: ExperimentSpec) -> int:
    return max((spec.confirmations or 0) + 1, spec.repeats)


def _are_enough(spec: ExperimentSpec, trial: Trial, finals: Sequence[Measurement]) -> bool:
    return len(finals) >= _least_finals(spec) or (bool(finals) and _is_steady(spec, trial.runs))


def _is_steady(spec: ExperimentSpec, runs: Sequence[Measurement]) -> bool:
    """Whether it gives the same figures every time, or every time that it runs alone."""
    metrics = watched_metrics(spec)
    return any(
        len(some) > 1 and len({tuple(run.metrics[name] for name in metrics) for run in some}) == 1
        for some in (runs, ranking.preferably_alone(runs))
    )
