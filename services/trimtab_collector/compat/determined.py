"""What Prometheus scrapes, on the paths at which Determined's master serves it."""

import json

import prometheus_client
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily

from trimtab_collector.attribution.mappings import LABELS
from trimtab_collector.attribution.nodes import target_groups
from trimtab_collector.settings import CollectorSettings
from trimtab_collector.usage.api import LiveApi
from trimtab_collector.usage.gauges import use_gauges
from trimtab_protos.trimtab.collector.v1 import GetUseRequest
from trimtab_runtime.access import Access, Rule
from trimtab_runtime.servers.http import HttpServer, metrics_response


def add_routes(http: HttpServer, live: LiveApi, settings: CollectorSettings) -> None:
    async def job_metrics() -> list[GaugeMetricFamily]:
        return use_gauges(await live.get_use(GetUseRequest()))

    async def mappings(request: web.Request) -> web.Response:
        gauges = {
            gauge: GaugeMetricFamily(gauge.value, "1 while this mapping holds.", labels=labels)
            for gauge, labels in LABELS.items()
        }
        for link in await live.links():
            gauges[link.gauge].add_metric(link.values, 1)
        return await metrics_response(list(gauges.values()))

    async def discovery(request: web.Request) -> web.Response:
        nodes = await live.nodes(with_hosts=settings.discover_job_hosts)
        groups = target_groups(nodes, settings.dcgm_port, settings.cadvisor_port)
        return web.Response(body=json.dumps(groups).encode(), content_type="application/json")

    async def process_metrics(request: web.Request) -> web.Response:
        """Without the mappings, or a server that scrapes both routes would have each twice."""
        healthy = GaugeMetricFamily("determined_healthy", "1 while ready.", value=http.is_ready())
        return await metrics_response([*prometheus_client.REGISTRY.collect(), healthy])

    http.add_metrics(job_metrics)
    http.add("*", "/prom/det-state-metrics", mappings, Rule(Access.READER))
    http.add("*", "/prom/det-http-sd-config", discovery, Rule(Access.READER))
    http.add("*", "/debug/prom/metrics", process_metrics, Rule(Access.READER))
