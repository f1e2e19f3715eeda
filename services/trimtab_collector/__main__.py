"""Puts the collector's parts together, and runs it."""

import gc
from datetime import timedelta
from functools import partial

import prometheus_client

from trimtab_collector.attribution.api import AttributionApi
from trimtab_collector.attribution.claims import Claims
from trimtab_collector.attribution.nodes import Nodes
from trimtab_collector.compat.cpe import BenchmarkResults
from trimtab_collector.compat.determined import add_routes
from trimtab_collector.diagnosis.api import DiagnosesApi
from trimtab_collector.diagnosis.detector import SlowdownDetector
from trimtab_collector.diagnosis.failure import Failures
from trimtab_collector.diagnosis.growth import Growths
from trimtab_collector.diagnosis.schedule import Schedule
from trimtab_collector.diagnosis.statuses import RankStatuses
from trimtab_collector.diagnosis.store import DiagnosisStore
from trimtab_collector.diff.api import DiffsApi
from trimtab_collector.diff.setups import Setups
from trimtab_collector.diff.summaries import Summaries
from trimtab_collector.fleet.api import FleetApi
from trimtab_collector.fleet.bookkeeper import Bookkeeper
from trimtab_collector.fleet.decisions.prices import Price, Prices
from trimtab_collector.fleet.ledger import Ledger
from trimtab_collector.fleet.suspects import Suspects
from trimtab_collector.fleet.watch import Watch
from trimtab_collector.ingest.api import ReportsApi
from trimtab_collector.jobs.api import JobsApi
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.jobs.load import COUNT_SECONDS, Load
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.post_mortems import PostMortems
from trimtab_collector.jobs.profiles import Profiles
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.watchdog import Watchdog
from trimtab_collector.kubernetes import webhook
from trimtab_collector.kubernetes.enrolment import Enrolment
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.kubelet_client import KubeletClient
from trimtab_collector.kubernetes.reconciler import Reconciler
from trimtab_collector.notifications.api import NotificationsApi
from trimtab_collector.notifications.incidents import Incidents
from trimtab_collector.notifications.queue import Queue
from trimtab_collector.notifications.sender import Sender
from trimtab_collector.notifications.urls import UrlCipher
from trimtab_collector.settings import CollectorSettings
from trimtab_collector.usage.api import LiveApi
from trimtab_collector.usage.trials import Trials
from trimtab_collector.views.api import JobViewsApi
from trimtab_collector.views.rollups import CATCH_UP_SECONDS, Rollups
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_runtime.service import Service, run

_Collector = Service[CollectorSettings]

_SWEEP_SECONDS = 10
# At Python's 700, the objects of calls in flight are collected over and over, and soon grow old.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# A scrape of 10,000 jobs makes about this many, and frees them again without a collection.
_OBJECTS_WHEN_BUSY = 1_000_000


def assemble(service: _Collector) -> None:
    settings, store = service.settings, service.store
    members = Members(store)
    load = Load(members, settings.reports_per_second, settings.hang_after_seconds)
    service.every(COUNT_SECONDS, "count of members", partial(_count_members, load))
    series = Series(store, timedelta(days=settings.series_retention_days))
    history = max(series.retention, timedelta(days=settings.history_retention_days))
    catalog, profiles = Catalog(store, members), Profiles(store, history)
    registry = Registry(catalog, members, series)
    service.rpc.add(JobsApi(registry, profiles))
    lost_after = timedelta(seconds=settings.lost_after_seconds)
    usage_every = timedelta(seconds=settings.usage_event_seconds)
    watchdog = Watchdog(registry, load, lost_after, usage_every)
    service.background("watchdog", watchdog.find_lost)
    service.background("round of runs", watchdog.visit_runs)

    rollups = Rollups(store, members, series, load, history)
    service.every(CATCH_UP_SECONDS, "roll-ups", rollups.catch_up)
    service.consume("job", {"job.ended": rollups.on_job_ended})
    service.rpc.add(JobViewsApi(catalog, rollups))

    setups = Setups(store, history)
    registry.on_delete.append(setups.delete)
    summaries = Summaries(catalog, members, profiles, setups, rollups)
    service.rpc.add(DiffsApi(summaries))

    cool_down = timedelta(seconds=settings.trace_cool_down_seconds)
    hang_after = timedelta(seconds=settings.hang_after_seconds)
    states = DiagnosisStore(store, history)
    statuses = RankStatuses(store, members, series.retention)
    growths = Growths(store, catalog, history)
    registry.on_delete.append(growths.delete)
    post_mortems = PostMortems(store, catalog, history, series.retention)
    service.rpc.add(post_mortems)
    registry.on_delete.append(post_mortems.delete)
    failures = Failures(post_mortems, members, states, service.tokens)
    registry.find_failure = failures.in_brief
    schedule = Schedule(states, statuses, load, hang_after)
    detector = SlowdownDetector(
        states,
        statuses,
        profiles,
        catalog,
        series,
        summaries,
        cool_down,
        hang_after,
        growths,
        failures,
        schedule,
    )
    diagnoses = DiagnosesApi(detector)
    service.rpc.add(diagnoses)
    service.background("diagnosis", lambda: schedule.run_promptly(detector.try_to_review))
    service.background("later reviews", lambda: schedule.run_in_spare_time(detector.try_to_review))
    service.background("search for silent ranks", schedule.find_silences)
    service.consume("job", {"job.ended": detector.on_job_ended})
    service.http.add_metrics(diagnoses.slowdown_gauge)

    registry.on_delete += [rollups.delete, states.delete, statuses.delete, profiles.delete]
    reports = ReportsApi(
        registry,
        members,
        series,
        rollups,
        detector,
        load,
        service.rpc.fairness,
        settings.lost_after_seconds,
    )
    service.rpc.add(reports, native_requests={"Report"})
    service.rpc.takes_own_turn = reports.takes_own_turn
    service.rpc.on_full = load.note_overload

    _add_notifications(service, registry, failures)
    _add_fleet(service, registry, detector, load)

    results = BenchmarkResults(store, timedelta(days=settings.event_retention_days))
    service.consume("benchmark", results.event_handlers)
    service.every(1, "benchmark results", results.refresh)
    prometheus_client.REGISTRY.register(results)

    trials, nodes = _add_usage(service, registry, load)
    _add_cluster(service, reports, trials, nodes)
    # After the cluster's hook, which may send a member to another run.
    reports.before_join.append(setups.record)


async def _count_members(load: Load) -> None:
    await load.count_members()
    if load.is_busy:
        # Collections are then rare, so the older generations must not wait for ten of them each.
        gc.set_threshold(_OBJECTS_WHEN_BUSY, 3, 3)
    else:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 10, 10)


def _add_notifications(service: _Collector, registry: Registry, failures: Failures) -> None:
    settings = service.settings
    queue = Queue(service.store, timedelta(days=settings.event_retention_days))
    registry.on_delete.append(queue.delete_job)
    incidents = Incidents(queue, registry.catalog, failures)
    service.consume("job", incidents.job_handlers)
    service.consume("host", {"host.suspect": incidents.on_suspect_host})
    sender = Sender(queue, UrlCipher(settings.secrets_dir, Home.find().private))
    service.as_leader("notifications", sender.run)
    service.rpc.add(NotificationsApi(queue, sender))


def _add_fleet(
    service: _Collector, registry: Registry, detector: SlowdownDetector, load: Load
) -> None:
    settings, store = service.settings, service.store
    ledger = Ledger(store)
    bookkeeper = Bookkeeper(
        store, ledger, registry.members, detector, load, settings.idle_after_seconds
    )
    suspects = Suspects(store, ledger)
    registry.before_delete += [bookkeeper.before_delete, suspects.forget]
    watch = Watch(bookkeeper, load, settings.idle_event_seconds)
    service.as_leader("fleet", bookkeeper.run, watch.run, suspects.run)
    service.background("ledger", ledger.follow)
    prices = Prices(
        Price.parse(settings.gpu_price, "TRIMTAB_GPU_PRICE"),
        Price.parse(settings.core_price, "TRIMTAB_CORE_PRICE"),
    )
    fleet = FleetApi(bookkeeper, suspects, prices, settings.currency)
    service.rpc.add(fleet)
    service.http.add_metrics(fleet.gauges)


def _add_usage(service: _Collector, registry: Registry, load: Load) -> tuple[Trials, Nodes]:
    settings, store = service.settings, service.store
    retention = timedelta(days=settings.event_retention_days)
    claims, nodes, trials = Claims(store, retention), Nodes(store, retention), Trials(store)
    attribution = AttributionApi(claims, nodes)
    service.rpc.add(attribution)
    service.consume("attribution", attribution.event_handlers)
    of_trials = ("trial.started", "trial.usage", "trial.finished")
    service.consume("trial", dict.fromkeys(of_trials, trials.on_trial))
    # A deletion takes the events that say that its trials have ended, perhaps before we read them.
    endings = ("experiment.finished", "experiment.deleted")
    service.consume("experiment", dict.fromkeys(endings, trials.on_experiment_finished))
    service.on_every_replica("benchmark.deleted", trials.on_experiment_finished)
    idle_after = timedelta(seconds=settings.idle_after_seconds)
    live = LiveApi(registry, trials, claims, nodes, load, idle_after)
    service.background("live use", live.open)
    service.rpc.add(live)
    add_routes(service.http, live, settings)
    return trials, nodes


def _add_cluster(service: _Collector, reports: ReportsApi, trials: Trials, nodes: Nodes) -> None:
    """Every replica watches, since a rank may join at any of them. Only the leader measures."""
    if (kubernetes := service.kubernetes) is None:
        return
    inventory = Inventory(kubernetes)
    for mirror in inventory.mirrors:
        service.background(f"watch of {mirror.kind.api_version} {mirror.kind.plural}", mirror.run)
    service.every(_SWEEP_SECONDS, "sweep of deleted objects", inventory.sweep)
    enrolment = Enrolment(inventory, reports)
    reports.before_join.append(enrolment.adopt)
    if folder := service.settings.webhook_certificate_dir:
        serve = partial(webhook.serve, kubernetes, inventory, service.settings, folder)
        service.background("admission webhook", serve)
    kubelets = KubeletClient(kubernetes, service.settings)
    # A round takes up to three times this, and is the pods' heartbeat.
    seconds = min(service.settings.pod_sample_seconds, service.settings.lost_after_seconds / 6)
    service.as_leader(
        "cluster", lambda: Reconciler(kubelets, enrolment, trials, nodes).run(seconds)
    )


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    run(COLLECTOR, CollectorSettings, assemble)


if __name__ == "__main__":
    main()
