"""Drives the real plan of a search, with a function in place of processes and the store."""

from dataclasses import replace

from trimtab_core.terms import parse_limit, parse_parameter
from trimtab_experiments import states
from trimtab_experiments.spec import completed
from trimtab_experiments.states import Ending
from trimtab_optimizer.tuning.decisions import warm_start
from trimtab_optimizer.tuning.decisions.search_plan import SearchPlan
from trimtab_protos.trimtab.optimizer import v1 as api


def experiment_of(params, name="a/b", maximize=("y",), minimize=(), limits=(), **fields):
    spec = api.ExperimentSpec(
        parameters=[parse_parameter(key, text) for key, text in params.items()],
        objectives=[api.Objective(m, True) for m in maximize] + [*map(api.Objective, minimize)],
        limits=[parse_limit(text, "") for text in limits],
        **{"seed": 1, **fields},
    )
    return api.Experiment(name=name, uid=name, kind="Tune", spec=completed(spec, {}))


async def search(experiment, measure, *, earlier=(), restart_at=None, cores=0):
    """Keeps `parallel` trials under way. `measure` returns the metrics, or None for a failure.

    With `cores`, it also gets its share of so many. A run takes 10 seconds, and an experiment
    that has trials goes on from them.
    """

    async def history_for(_):
        chosen = warm_start.choose(experiment, earlier)
        return [warm_start.as_history(experiment.spec, other, other.trials) for other in chosen]

    plan, trials, running = SearchPlan(api.Caller(), history_for), list(experiment.trials), []
    while True:
        if len(trials) == restart_at:
            plan = SearchPlan(api.Caller(), history_for)
        has_room = len(running) < experiment.spec.parallel
        if has_room and (trial := await plan.next_trial(experiment, trials)):
            trials[trial.number - 1 : trial.number] = [trial]
            running.append(trial)
            continue
        if not running:
            break
        trial = running.pop(0)
        trial = trials[trial.number - 1] = replace(trial, runs=list(trial.runs))
        ending = Ending("succeeded", "", "")
        given = {"cores": cores // plan.workload(experiment, trial).parallel} if cores else {}
        assert not (trial.stage and running), "a leader must run alone"
        while ending.state == "succeeded" and len(trial.runs) < trial.planned_runs:
            if (metrics := measure(**trial.values, **given)) is None:
                ending = Ending("failed", "Error", "it broke")
            else:
                trial.runs.append(api.Measurement(metrics, seconds=10))
                experiment.seconds += 10
                plan.assess(experiment, trial)
        states.end(trial, ending)
    plan.summarize(experiment, trials)
    states.end(experiment, plan.ending(experiment, trials))
    experiment.trials = trials
    experiment.counts = api.TrialCounts(succeeded=sum(t.state == "succeeded" for t in trials))
    return experiment
