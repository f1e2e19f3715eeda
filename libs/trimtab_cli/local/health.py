"""Asks each process whether it is well."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_core.access import credentials, nats_logins
from trimtab_core.access.sign_in import CONSOLE
from trimtab_core.errors import TrimtabError
from trimtab_core.home import Home
from trimtab_core.rpc import discovery
from trimtab_core.rpc.discovery import SERVICES, configured_address, split_address
from trimtab_core.tls import Tls, client_context, from_variables

_TIMEOUT_SECONDS = 3.0
_NOT_OURS = {"pid": None, "restarts": 0, "grpc": None, "http": None}


def service_checks(http_address: str, tls: Tls | None = None) -> dict[str, bool]:
    """The service's own view: "serving", "mongodb" and "nats". Empty if it does not answer."""
    host, port = split_address(http_address, "http")
    server = (
        http.client.HTTPSConnection(
            host, port, timeout=_TIMEOUT_SECONDS, context=client_context(tls)
        )
        if tls
        else http.client.HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
    )
    try:
        with closing(server):
            server.request("GET", "/readyz")
            return dict(json.load(server.getresponse()))
    except (OSError, ValueError, http.client.HTTPException):
        return {}


def accepts_connections(address: str) -> bool:
    is_path = address.startswith("/")
    with socket.socket(socket.AF_UNIX if is_path else socket.AF_INET) as client:
        client.settimeout(_TIMEOUT_SECONDS)
        return client.connect_ex(address if is_path else split_address(address, "address")) == 0


def local_status(home: Home) -> dict[str, Any]:
    state = home.state() or {}
    known = state.get("processes", {})
    processes = {}
    if known:
        tls = from_variables(state["tls"])
        with ThreadPoolExecutor() as pool:
            addresses = [known[service.name]["http"] for service in SERVICES]
            views = list(pool.map(lambda address: service_checks(address, tls), addresses))
        for server in (MONGODB, NATS):
            entry = known.get(server, {})
            opinions = [view[server] for view in views if view]
            listening = accepts_connections(entry["address"]) if entry else any(opinions)
            healthy = listening and (any(opinions) or not opinions)
            processes[server] = {**_NOT_OURS, **entry, "healthy": healthy}
        for service, view in zip(SERVICES, views, strict=True):
            healthy = bool(view) and view["serving"] and view[MONGODB]
            processes[service.name] = {**known[service.name], "healthy": healthy}
        if console := known.get(CONSOLE):
            healthy = service_checks(console["http"], tls).get("serving", False)
            processes[CONSOLE] = {**_NOT_OURS, **console, "healthy": healthy}
    return {
        "processes": processes,
        "home": str(home.root),
        "supervisor_pid": state.get("pid"),
        **{f"{role}_token_file": str(home.token_file(role)) for role in credentials.ROLES},
        **{
            f"{user}_url_file": str(nats_logins.url_file(home, user)) if NATS in known else None
            for user in nats_logins.OUTSIDERS
        },
    }


def remote_status() -> dict[str, Any]:
    """The health of the services that the environment names, by gRPC's health check."""
    import asyncio

    from grpclib.health.v1.health_grpc import HealthStub
    from grpclib.health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    from trimtab_core.rpc.link import Link
    from trimtab_protos.trimtab.operations.v1 import OperationsStub

    async def check(service: discovery.ServiceInfo) -> dict[str, Any]:
        address = configured_address(service)
        assert address is not None
        found = {**_NOT_OURS, "grpc": f"{address[0]}:{address[1]}"}
        try:
            with (
                closing(Link(service, lambda: discovery.find_token("admin"))) as link,
                # Any of our stubs gives the channel and the token.
                link.call(OperationsStub) as stub,
            ):
                reply = await HealthStub(stub.channel).Check(
                    HealthCheckRequest(), timeout=_TIMEOUT_SECONDS, metadata=stub.metadata
                )
                return {**found, "healthy": reply.status == HealthCheckResponse.SERVING}
        except TrimtabError as error:
            return {**found, "healthy": False, "problem": str(error)}

    processes = {s.name: asyncio.run(check(s)) for s in SERVICES if configured_address(s)}
    return {"processes": processes, "home": None, "admin_token_file": None}
