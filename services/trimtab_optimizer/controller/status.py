"""The status that a resource shows, which must fit into etcd however large its experiment is."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from trimtab_manifests.cpe.status import benchmark_resource
from trimtab_manifests.morphling.manifest import TRIAL
from trimtab_manifests.morphling.status import experiment_resource, trial_resource
from trimtab_manifests.reading.conditions import plain_time
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial

Object = dict[str, Any]

MAX_STATUS_BYTES = 128 * 2**10
_MAX_MESSAGE_CHARACTERS = 2000
_NESTED = "associatedExperimentStatus"


def status_of(experiment: Experiment, trials: Sequence[Trial]) -> Object:
    if experiment.kind == TRIAL and trials:
        return trial_status(experiment, trials[0])
    resource_of = benchmark_resource if experiment.benchmark else experiment_resource
    status = resource_of(experiment, trials)["status"]
    if _NESTED in status:
        status["conditions"] = bounded(status[_NESTED])["conditions"]
    if experiment.best and not experiment.benchmark:
        status["optimalParameters"] = _in_one_line(experiment.best)
    if experiment.notes:
        status["notes"] = experiment.notes
    return bounded(status)


def trial_status(experiment: Experiment, trial: Trial) -> Object:
    return {**trial_resource(experiment, trial)["status"], "parameters": _in_one_line(trial)}


def bounded(status: Object) -> Object:
    """Drops the parsers' full results, and then the older half of the longest list in turn."""
    if _size(status) <= MAX_STATUS_BYTES:
        return status
    status["truncated"] = True
    for result in status.get("results", ()):
        for repetition in result["repetitions"]:
            del repetition["parseResult"]
    sizes = {k: _size(v) for k, v in status.items() if isinstance(v, list) and k != "conditions"}
    while _size(status) > MAX_STATUS_BYTES and sizes:
        longest = max(sizes, key=lambda key: (key != "bestResults", sizes[key]))
        status[longest] = status[longest][(len(status[longest]) + 1) // 2 :]
        sizes[longest] = _size(status[longest])
        if not status[longest]:
            del sizes[longest]
    return status


def condition(kind: str, reason: str, message: str, shown: Mapping[str, Any]) -> Object:
    """A condition that holds. If the status `shown` has the same, its time stays."""
    message = message[:_MAX_MESSAGE_CHARACTERS]
    new = {"type": kind, "status": "True", "reason": reason, "message": message}
    same = (each for each in shown.get("conditions", ()) if new.items() <= each.items())
    return next(same, {**new, "lastUpdateTime": plain_time(datetime.now(UTC))})


def has_finished(status: Mapping[str, Any]) -> bool:
    """Whether a status, which Morphling or CPE may have written, says that the work is over."""
    done, _, total = str(status.get("jobCompleted", "")).partition("/")
    ended = (each for each in status.get("conditions", ()) if each.get("status") == "True")
    return bool(
        status.get("completionTime")
        or (total and done == total)
        or any(each.get("type") in ("Completed", "Succeeded") for each in ended)
    )


def _in_one_line(trial: Trial) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(trial.values.items()))[:1000]


def _size(part: object) -> int:
    return len(json.dumps(part))
