"""How a client finds a service, its token and TLS: the environment first, then the local home."""

import os
from dataclasses import dataclass
from typing import Literal

from trimtab_core import tls
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.files import read_secret
from trimtab_core.home import Home


@dataclass(frozen=True)
class ServiceInfo:
    name: str
    # The stem of its variable, its package and its collections.
    short_name: str
    grpc_port: int
    http_port: int

    @property
    def address_variable(self) -> str:
        return f"TRIMTAB_{self.short_name.upper()}_ADDR"


SWITCH = ServiceInfo("switch-service", "switch", 8899, 8903)
BRAIN = ServiceInfo("brain-service", "brain", 50001, 8904)
OPTIMIZER = ServiceInfo("optimizer-service", "optimizer", 9996, 8902)
COLLECTOR = ServiceInfo("metrics-collector", "collector", 8900, 8901)
SERVICES = (COLLECTOR, SWITCH, BRAIN, OPTIMIZER)


def configured_address(service: ServiceInfo) -> tuple[str, int] | None:
    if address := os.environ.get(service.address_variable):
        return split_address(address, service.address_variable)
    host = os.environ.get("TRIMTAB_HOST")
    if not host and service is SWITCH:
        host = os.environ.get("MINDX_SERVER_IP")
    return (host.strip("[]"), service.grpc_port) if host else None


def is_configured() -> bool:
    """Whether the environment points at services other than those of the local home."""
    variables = ("TRIMTAB_HOST", *(service.address_variable for service in SERVICES))
    return any(os.environ.get(variable) for variable in variables)


def find_address(service: ServiceInfo) -> tuple[str, int]:
    if address := configured_address(service):
        return address
    # The default ports are never tried blindly: on a shared machine they may be another user's,
    # who would receive our token.
    state = Home.find().state()
    if state is None:
        raise UnavailableError(
            f"{service.name} is not running; start it with `trimtab up`, "
            f"or set {service.address_variable} to its address"
        )
    return split_address(state["processes"][service.name]["grpc"], service.name)


def find_tls(address: tuple[str, int]) -> tls.Tls | None:
    """The environment's TLS files, or else those that the local process at `address` uses."""
    if configured := tls.from_variables(os.environ):
        return configured
    state = Home.find().state() or {}
    local = (known for process in state.get("processes", {}).values() for known in process.values())
    return tls.from_variables(state["tls"]) if "{}:{}".format(*address) in local else None


def find_token(role: Literal["admin", "trainer"]) -> str | None:
    if token := os.environ.get("TRIMTAB_TOKEN"):
        return token.strip()
    if path := os.environ.get("TRIMTAB_TOKEN_FILE"):
        return read_secret(path, "TRIMTAB_TOKEN_FILE")
    file = Home.find().token_file(role)
    return read_secret(file, file.name) if os.access(file, os.R_OK) else None


def split_address(address: str, field: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InvalidInputError(f"{field}: {address!r} must be HOST:PORT")
    return host.strip("[]"), int(port)
