"""Adds attribution, live use and their routes to the collector."""

from datetime import timedelta

from trimtab_collector.attribution.api import AttributionApi
from trimtab_collector.attribution.claims import Claims
from trimtab_collector.attribution.discovery import Ports
from trimtab_collector.attribution.nodes import Nodes
from trimtab_collector.compat.determined import add_routes
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.settings import CollectorSettings
from trimtab_collector.usage.api import Board
from trimtab_collector.usage.trials import Trials
from trimtab_runtime.service import Service


def add_attribution(
    service: Service[CollectorSettings], registry: Registry
) -> tuple[Trials, Nodes]:
    settings, store = service.settings, service.store
    retention = timedelta(days=settings.event_retention_days)
    claims, nodes, trials = Claims(store, retention), Nodes(store, retention), Trials(store)
    attribution = AttributionApi(claims, nodes)
    service.rpc.add(attribution)
    service.consume("attribution", attribution.event_handlers)
    service.consume(
        "trial",
        {
            "trial.started": trials.on_started,
            "trial.usage": trials.on_usage,
            "trial.finished": trials.on_finished,
        },
    )
    # A deletion takes the events that say that its trials have ended, perhaps before we read them.
    endings = ("experiment.finished", "experiment.deleted")
    service.consume("experiment", dict.fromkeys(endings, trials.on_experiment_finished))
    service.on_every_replica("benchmark.deleted", trials.on_experiment_finished)
    idle_after = timedelta(seconds=settings.idle_after_seconds)
    board = Board(registry, trials, claims, nodes, idle_after=idle_after)
    service.background("live use", board.open)
    service.rpc.add(board)
    ports = Ports(settings.dcgm_port, settings.cadvisor_port)
    add_routes(service.http, board, ports, discover_hosts=settings.discover_job_hosts)
    return trials, nodes
