"""Which exporters Prometheus should scrape on each node."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from trimtab_collector.jobs.validation import check_capacity, check_range
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, check_labels
from trimtab_protos.trimtab.collector.v1 import Node

_HOST_NAME = re.compile(r"(?=.{1,253}$)\w([\w-]*\w)?(\.\w([\w-]*\w)?)*\.?", re.ASCII)
_MAX_ADDRESSES = 16
_MAX_KEEP_SECONDS = 366 * 86400


class Ports(NamedTuple):
    """0 means that there is no such exporter."""

    dcgm: int
    cadvisor: int


def check_node(node: Node) -> None:
    check_identifier(node.id, "id")
    check_labels(node.pools, "pools")
    if len(node.addresses) > _MAX_ADDRESSES:
        raise InvalidInputError(f"addresses: send at most {_MAX_ADDRESSES}")
    for address in node.addresses:
        if not is_address(address):
            raise InvalidInputError(
                f"addresses: {address[:80]!r} must be a host name or an IP address, with no port"
            )
    check_capacity(node.capacity, "capacity")
    check_range(node.dcgm_port or 0, "dcgm_port", 65535)
    check_range(node.cadvisor_port or 0, "cadvisor_port", 65535)
    check_range(node.keep_seconds, "keep_seconds", _MAX_KEEP_SECONDS)


def is_address(text: str) -> bool:
    try:
        return "%" not in str(ipaddress.ip_address(text))
    except ValueError:
        return _HOST_NAME.fullmatch(text) is not None


def target_groups(nodes: Iterable[Node], defaults: Ports) -> list[dict[str, Any]]:
    """The body of an answer to Prometheus's HTTP service discovery."""
    return [
        {
            "targets": _targets(node, defaults),
            "labels": {"det_agent_id": node.id, "det_resource_pool": ",".join(node.pools)},
        }
        for node in nodes
    ]


def _targets(node: Node, defaults: Ports) -> list[str]:
    dcgm, cadvisor = node.dcgm_port, node.cadvisor_port
    if dcgm is None:
        dcgm = defaults.dcgm if node.capacity and node.capacity.gpus else 0
    if cadvisor is None:
        cadvisor = defaults.cadvisor
    hosts = [f"[{each}]" if ":" in each else each for each in dict.fromkeys(node.addresses)]
    return [f"{host}:{port}" for host in hosts for port in (dcgm, cadvisor) if port]
