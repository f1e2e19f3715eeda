"""What Prometheus scrapes, on the paths at which Determined's master serves it."""

import json

import prometheus_client
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily

from trimtab_collector.attribution.discovery import Ports, target_groups
from trimtab_collector.usage.api import LiveApi
from trimtab_collector.usage.gauges import mapping_gauges, use_gauges
from trimtab_runtime.servers.http import HttpServer, metrics_response
from trimtab_runtime.servers.tokens import Access


def add_routes(http: HttpServer, live: LiveApi, ports: Ports, *, discover_hosts: bool) -> None:
    async def job_metrics() -> list[GaugeMetricFamily]:
        return use_gauges(await live.use())

    async def mappings(request: web.Request) -> web.Response:
        return metrics_response(mapping_gauges(await live.links()))

    async def discovery(request: web.Request) -> web.Response:
        groups = target_groups(await live.nodes(with_hosts=discover_hosts), ports)
        return web.Response(body=json.dumps(groups).encode(), content_type="application/json")

    async def process_metrics(request: web.Request) -> web.Response:
        """Without the mappings, or a server that scrapes both routes would have each twice."""
        healthy = GaugeMetricFamily("determined_healthy", "1 while ready.", value=http.is_ready())
        return metrics_response([*prometheus_client.REGISTRY.collect(), healthy])

    http.add_metrics(job_metrics)
    http.add("*", "/prom/det-state-metrics", mappings, Access.READER)
    http.add("*", "/prom/det-http-sd-config", discovery, Access.READER)
    http.add("*", "/debug/prom/metrics", process_metrics, Access.READER)
