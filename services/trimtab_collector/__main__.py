"""metrics-collector."""

from datetime import timedelta

import prometheus_client

from trimtab_collector.compat.cpe import BenchmarkResults
from trimtab_collector.diagnosis.assembly import add_diagnosis
from trimtab_collector.ingest.api import ReportsApi
from trimtab_collector.jobs.api import JobsApi
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.profiles import Profiles
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.watchdog import Watchdog
from trimtab_collector.kubernetes.assembly import add_cluster
from trimtab_collector.settings import CollectorSettings
from trimtab_collector.usage.assembly import add_attribution
from trimtab_collector.views.api import JobViewsApi
from trimtab_collector.views.rollups import CATCH_UP_SECONDS, Rollups
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_runtime.servers.tokens import Access
from trimtab_runtime.service import Service, run


def assemble(service: Service[CollectorSettings]) -> None:
    settings = service.settings
    members = Members(service.store)
    series = Series(service.store, timedelta(days=settings.series_retention_days))
    registry = Registry(service.store, members, series)
    history = max(series.retention, timedelta(days=settings.history_retention_days))
    rollups = Rollups(service.store, members, series, history)
    registry.on_delete.append(rollups.delete)
    service.every(CATCH_UP_SECONDS, "roll-ups", rollups.catch_up)
    service.consume("job", {"job.ended": rollups.on_job_ended})
    service.rpc.add(JobViewsApi(registry, rollups))
    profiles = Profiles(service.store, history)
    detective = add_diagnosis(service, registry, members, series, profiles, history)
    reports = ReportsApi(registry, members, series, rollups, detective, settings.lost_after_seconds)
    service.rpc.add(reports, Access.TRAINER, native_requests={"Report"})
    service.rpc.add(JobsApi(registry, members, series, profiles))
    watchdog = Watchdog(
        registry,
        members,
        lost_after=timedelta(seconds=settings.lost_after_seconds),
        usage_every=timedelta(seconds=settings.usage_event_seconds),
    )
    service.background("watchdog", watchdog.run)
    results = BenchmarkResults(service.store, timedelta(days=settings.event_retention_days))
    service.consume(
        "benchmark",
        {
            "benchmark.measured": results.on_measured,
            "benchmark.outdated": results.on_outdated,
            "benchmark.deleted": results.on_deleted,
        },
    )
    service.every(1, "benchmark results", results.refresh)
    prometheus_client.REGISTRY.register(results)
    trials, nodes = add_attribution(service, registry)
    add_cluster(service, registry, members, reports, trials, nodes)


def main() -> None:
    run(COLLECTOR, CollectorSettings, assemble)


if __name__ == "__main__":
    main()
