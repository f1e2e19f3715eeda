"""A scheduler that talks to the collector, and what Prometheus would read from it."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as api

STATE = "/prom/det-state-metrics"
DISCOVERY = "/prom/det-http-sd-config"


class Scheduler:
    """`await scheduler.add_node(api.Node(...))` makes the call of that name."""

    def __init__(self, stack, address=None):
        address = split_address(address or stack.address(COLLECTOR.name), "address")
        self.link = Link(COLLECTOR, stack.token, address=address)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.link.close()

    def __getattr__(self, method):
        async def call(request):
            with self.link.call(api.AttributionStub) as collector:
                await getattr(collector, method)(request)

        return call


def fetch(stack, path, *, address=None, token=None, method="GET"):
    request = urllib.request.Request(
        f"http://{address or stack.address(COLLECTOR.name, 'http')}{path}",
        headers={"Authorization": f"Bearer {token or stack.token('reader')}"},
        method=method,
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.read().decode()


def samples(text, mentioning=""):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if not mentioning or any(mentioning in value for value in sample.labels.values())
    ]


def mappings(stack, mentioning="", **options):
    return read_mappings(fetch(stack, STATE, **options), mentioning)


def read_mappings(text, mentioning=""):
    """Each series as a short name and its label values, which the exposition sorts by label."""
    found = samples(text, mentioning)
    assert all(sample.value == 1 for sample in found)
    return sorted((_SHORT[sample.name], *sample.labels.values()) for sample in found)


def targets(stack, mentioning=""):
    return read_targets(fetch(stack, DISCOVERY), mentioning)


def read_targets(text, mentioning=""):
    groups = json.loads(text)
    return {
        group["labels"]["det_agent_id"]: (group["targets"], group["labels"]["det_resource_pool"])
        for group in groups
        if mentioning in group["labels"]["det_agent_id"]
    }


_SHORT = {
    "det_container_id_allocation_id": "CA",
    "det_allocation_id_task_id_task_actor": "AT",
    "det_container_id_runtime_container_id": "CR",
    "det_job_id_experiment_id": "JE",
    "det_experiment_id_label": "EL",
    "det_gpu_uuid_container_id": "GC",
}
