"""Builds the events that are published when trials and experiments change."""

from dataclasses import replace
from typing import Any

from trimtab_core.messages import to_plain
from trimtab_core.terms import typed_values
from trimtab_optimizer.engine.plan import Announcement
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ExperimentFinished, Trial, TrialEvent
from trimtab_runtime.events import Event


def event_of(experiment: Experiment, announcement: Announcement) -> Event:
    return Event.new(announcement.type, experiment.name, announcement.data)


def trial_event(event_type: str, experiment: Experiment, trial: Trial) -> Event:
    return Event.new(event_type, experiment.name, _trial_data(experiment, trial))


def finished_event(experiment: Experiment) -> Event:
    data = ExperimentFinished(
        name=experiment.name,
        uid=experiment.uid,
        kind=experiment.kind,
        state=experiment.state,
        reason=experiment.reason,
        job=experiment.job,
        revision=experiment.revision,
        assessment=" ".join(
            f"{each.message[0].upper()}{each.message[1:]}."
            for each in (experiment.confirmation, experiment.gain)
            if each
        ),
    )
    event = Event.new("experiment.finished", experiment.name, data)
    best = _trial_data(experiment, experiment.best) if experiment.best else None
    return replace(event, data={**event.data, "best": best})


def _trial_data(experiment: Experiment, trial: Trial) -> dict[str, Any]:
    data = TrialEvent(
        name=trial.name,
        experiment=experiment.name,
        job=experiment.job,
        number=trial.number,
        state=trial.state,
        reason=trial.reason,
        metrics=trial.metrics,
    )
    # A google.protobuf.Value has no whole numbers, and 16 should not become 16.0.
    return {**to_plain(data), "values": typed_values(experiment.kind, trial.values)}
