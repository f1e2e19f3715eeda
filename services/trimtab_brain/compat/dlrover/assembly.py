"""Adds DLRover's Brain, and its settings, to brain-service."""

from datetime import timedelta

from pydantic import Field, field_validator

from trimtab_brain.compat.dlrover.api import BrainApi
from trimtab_brain.compat.dlrover.decisions.options import Options, unknown_keys
from trimtab_brain.compat.dlrover.planner import Planner
from trimtab_brain.compat.dlrover.records import Records
from trimtab_brain.compat.dlrover.upkeep import Upkeep
from trimtab_brain.histories import Histories
from trimtab_brain.learning import RUN_EVENTS
from trimtab_brain.plans import Plans
from trimtab_brain.settings import BrainSettings
from trimtab_core.rpc.link import Link
from trimtab_runtime.service import Service


class SettingsWithDlrover(BrainSettings):
    brain_options: dict[str, str | float] = Field(
        {}, description="The settings of DLRover's algorithms, as a JSON object."
    )
    metrics_event_seconds: float = Field(
        5, ge=0.1, le=3600, description="How long a job's reports gather into one event."
    )

    @field_validator("brain_options")
    @classmethod
    def _check_options(cls, values: dict[str, str | float]) -> dict[str, str | float]:
        if unknown := unknown_keys(values):
            raise ValueError(f"no such setting: {', '.join(unknown)}; docs/brain.md lists them")
        Options().overridden(values)
        return values


def add_dlrover(
    service: Service[SettingsWithDlrover], histories: Histories, plans: Plans, collector: Link
) -> None:
    settings = service.settings
    records = Records(service.store, settings.retention)
    upkeep = Upkeep(histories, records, plans, timedelta(seconds=settings.metrics_event_seconds))
    planner = Planner(records, plans, collector, settings.caps, service.tokens.stranger)
    options = Options().overridden(settings.brain_options)
    api = BrainApi(records, planner, collector, options, on_exit=upkeep.add_to_history)
    service.rpc.add(api, native_requests={"persist_metrics"})
    service.consume("job", dict.fromkeys(RUN_EVENTS, upkeep.on_run))
    service.consume("job", {"job.deleted": upkeep.on_job_deleted})
    service.every(min(1, settings.metrics_event_seconds), "announcer", upkeep.announce_reports)
