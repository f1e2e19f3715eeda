"""Adds the cluster's side to the collector."""

from trimtab_collector.attribution.nodes import Nodes
from trimtab_collector.ingest.api import ReportsApi
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.kubernetes.enrolment import Enrolment
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.kubelet_client import KubeletClient
from trimtab_collector.kubernetes.reconciler import Survey
from trimtab_collector.kubernetes.runs import Books
from trimtab_collector.settings import CollectorSettings
from trimtab_collector.usage.trials import Trials
from trimtab_runtime.service import Service

_SWEEP_SECONDS = 10


def add_cluster(
    service: Service[CollectorSettings],
    registry: Registry,
    members: Members,
    reports: ReportsApi,
    trials: Trials,
    nodes: Nodes,
) -> None:
    """Every replica watches, since a rank may join at any of them. Only the leader measures."""
    if (kubernetes := service.kubernetes) is None:
        return
    inventory = Inventory(kubernetes)
    for mirror in inventory.mirrors:
        service.background(f"watch of {mirror.kind.api_version} {mirror.kind.plural}", mirror.run)
    service.every(_SWEEP_SECONDS, "sweep of deleted objects", inventory.sweep)
    enrolment = Enrolment(inventory, registry, members)
    reports.before_join.append(enrolment.adopt)
    books = Books(enrolment, registry, members, reports.report)
    kubelets = KubeletClient(kubernetes, service.settings)

    async def survey() -> None:
        # A round takes up to three times this, and is the pods' heartbeat.
        seconds = min(service.settings.pod_sample_seconds, service.settings.lost_after_seconds / 6)
        try:
            await Survey(kubelets, inventory, books, trials, nodes).run(seconds)
        finally:
            await kubelets.close()

    service.as_leader("cluster", survey)
