"""brain-service."""

from datetime import timedelta

from trimtab_brain.api import AdvisorApi
from trimtab_brain.compat.dlrover.api import BrainApi
from trimtab_brain.compat.dlrover.decisions.options import Options
from trimtab_brain.compat.dlrover.live_runs import Collector
from trimtab_brain.compat.dlrover.planner import Planner
from trimtab_brain.compat.dlrover.records import Records
from trimtab_brain.histories import Histories
from trimtab_brain.learning import Learning
from trimtab_brain.plans import Plans
from trimtab_brain.settings import BrainSettings
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR
from trimtab_protos.trimtab.brain.v1 import Caps
from trimtab_runtime.service import Service, run
from trimtab_runtime.tokens import Access


def assemble(service: Service[BrainSettings]) -> None:
    settings = service.settings
    retention = timedelta(days=settings.history_retention_days)
    caps = Caps(memory_bytes=settings.max_advised_memory, cpu_cores=settings.max_advised_cpu)
    histories = Histories(service.store, caps, retention)
    records = Records(service.store, retention)
    plans = Plans(service.store, retention)
    collector = Collector(service.link(COLLECTOR))
    learning = Learning(
        histories, records, plans, timedelta(seconds=settings.metrics_event_seconds)
    )

    planner = Planner(records, plans, collector, caps)
    options = Options().overridden(settings.brain_options)
    service.rpc.add(
        BrainApi(records, planner, collector, options, on_exit=learning.from_reports),
        Access.OPEN,
        native_requests={"persist_metrics"},
    )
    service.rpc.add(AdvisorApi(histories, plans, collector, caps))
    run_events = dict.fromkeys(("job.started", "job.usage", "job.ended"), learning.on_run)
    diagnoses = dict.fromkeys(("job.diagnosed", "job.recovered"), learning.on_diagnosis)
    service.consume("job", {**run_events, **diagnoses, "job.deleted": learning.on_job_deleted})
    service.consume("experiment", {"experiment.finished": learning.on_experiment_finished})
    service.every(min(1, settings.metrics_event_seconds), "announcer", learning.announce_reports)


def main() -> None:
    run(BRAIN, BrainSettings, assemble)


if __name__ == "__main__":
    main()
