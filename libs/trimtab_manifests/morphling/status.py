"""Experiments and trials as Kubernetes resources, with Morphling's status fields."""

import json
from collections.abc import Sequence

from trimtab_core.messages import to_plain
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_manifests.morphling.manifest import LLM_VERSION, TRIAL, experiment_part
from trimtab_manifests.morphling.objects import Object, trial_object
from trimtab_manifests.morphling.parameters import point_as_plain
from trimtab_manifests.reading.conditions import plain_condition, plain_time
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial

_TRIAL_STATES = (State.PENDING, State.RUNNING, State.SUCCEEDED, State.FAILED, State.KILLED)


def experiment_resource(experiment: Experiment, trials: Sequence[Trial]) -> Object:
    spec = spec_of(experiment)
    if experiment.kind == TRIAL:
        if trials:
            return trial_resource(experiment, trials[0])
        return {**json.loads(spec.manifest), "status": {}}
    if not spec.manifest:
        document = _our_object(experiment.kind, experiment.name, to_plain(spec))
    else:
        document = json.loads(spec.manifest)
        experiment_part(document).update(maxNumTrials=spec.max_trials, parallelism=spec.parallel)
    document["metadata"].update(
        uid=experiment.uid, creationTimestamp=plain_time(experiment.created_at)
    )
    status = _experiment_status(experiment, trials)
    if experiment.kind == LLM_VERSION:
        ended = plain_time(experiment.ended_at)
        status = _stated({"testCompletionTime": ended, "associatedExperimentStatus": status})
    return {**document, "status": status}


def trial_resource(experiment: Experiment, trial: Trial) -> Object:
    if not spec_of(experiment).manifest:
        point = point_as_plain(spec_of(experiment).parameters, trial.values)
        document = _our_object(TRIAL, trial.name, {"samplingResult": point})
    else:
        document = trial_object(experiment, trial.name, trial.values)
    document["metadata"]["creationTimestamp"] = plain_time(trial.created_at)
    status = {
        "conditions": [
            {**plain_condition(each), "lastTransitionTime": plain_time(each.changed_at)}
            for each in trial.conditions
        ],
        "startTime": plain_time(trial.created_at),
        "completionTime": plain_time(trial.ended_at),
        "trialResult": _result(experiment, trial) if trial.state == State.SUCCEEDED else None,
    }
    return {**document, "status": _stated(status)}


def _experiment_status(experiment: Experiment, trials: Sequence[Trial]) -> Object:
    status: Object = {
        "conditions": [plain_condition(each) for each in experiment.conditions],
        "startTime": plain_time(experiment.created_at),
        "completionTime": plain_time(experiment.ended_at),
        "currentOptimalTrial": experiment.best and _result(experiment, experiment.best),
        "trialsTotal": len(trials),
    }
    for state in _TRIAL_STATES:
        names = [trial.name.partition("/")[2] for trial in trials if trial.state == state]
        status |= {f"trials{state.capitalize()}": len(names), f"{state}TrialList": names}
    results = [_result(experiment, trial) for trial in trials if trial.state == State.SUCCEEDED]
    return _stated({**status, "trialResultList": results})


def _result(experiment: Experiment, trial: Trial) -> Object:
    spec = spec_of(experiment)
    names = dict.fromkeys([*(each.metric for each in spec.objectives), *sorted(trial.metrics)])
    return {
        "tunableParameters": point_as_plain(spec.parameters, trial.values),
        "objectiveMetricsObserved": [
            {"name": name, "value": repr(trial.metrics[name]).removesuffix(".0")} for name in names
        ],
    }


def _our_object(kind: str, full_name: str, spec: Object) -> Object:
    namespace, _, name = full_name.partition("/")
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "trimtab/v1", "kind": kind, "metadata": metadata, "spec": _stated(spec)}


def _stated(fields: Object) -> Object:
    """Morphling leaves out what is zero or empty."""
    return {key: value for key, value in fields.items() if value}
