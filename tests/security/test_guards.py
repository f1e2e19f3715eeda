"""Calls every RPC and route of the five processes as each kind of caller.

What is not named here must take the admin token and no other, so a new route is held to that.
"""

from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import grpc
import pytest

import trimtab
from tests.security.processes import processes_of
from tests.security.route_tables import tables_of
from tests.support import raw_grpc
from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import wait_for
from trimtab_cli.local.health import service_checks
from trimtab_core.access.sign_in import CONSOLE
from trimtab_core.tls import client_context

ANYONE = {"nobody", "impostor", "reader", "trainer", "admin"}
# Open on loopback, with mutual TLS or by a setting. Otherwise they need a token.
COMPATIBLE = (
    "/TrainingDataTrace/",
    "/brain.Brain/",
    "/api.storage.DB/",
    "/api.suggestion.Suggestion/",
    "/api.v1.beta1.Suggestion/",
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1.ServerReflection/",
    "/grpc.reflection.v1alpha.ServerReflection/",
    "/raw-parse",
)
FOR_TRAINERS = (
    "/trimtab.collector.v1.Reports/",
    "/trimtab.switch.v1.TraceSwitches/Watch",
    "/trimtab.switch.v1.TraceSwitches/Acknowledge",
    # For `trimtab run --tuned`. It shows settings, and no command, path or finding.
    "/trimtab.optimizer.v1.Speedups/FindSettings",
)
FOR_READERS = (
    *("/metrics", "/debug/prom/metrics", "/prom/det-state-metrics", "/prom/det-http-sd-config"),
    *("/parse", "/log", "/push"),
)
FOR_ANY_TOKEN = "/trimtab.access.v1.Tokens/GetCaller"
PROBES = ("/livez", "/readyz")
SIGNING_IN = ("/static/console.css", "/static/console.js", "/sign-in", "/sign-out")
# No handler gets past reading this, so the walk changes nothing.
NOT_A_MESSAGE = b"\xff"


def is_among(path, listed):
    return any(path == each or (each.endswith("/") and path.startswith(each)) for each in listed)


def entitled(process, method, path, *, compatible_are_open):
    if path in PROBES:
        return ANYONE
    if process == CONSOLE and (method, path) == ("POST", "/sign-in"):
        return set()  # It takes the admin token in its form, which the walk leaves empty.
    if process == CONSOLE and path in SIGNING_IN and (method == "POST" or path != "/sign-out"):
        return ANYONE
    if is_among(path, COMPATIBLE):
        readers = {"reader"} if path.startswith(("/grpc.", "/raw-parse")) else set()
        return ANYONE if compatible_are_open else {*readers, "trainer", "admin"}
    if path == FOR_ANY_TOKEN:
        return {"reader", "trainer", "admin"}
    if is_among(path, FOR_TRAINERS):
        return {"trainer", "admin"}
    return {"reader", "admin"} if path in FOR_READERS else {"admin"}


@pytest.fixture(scope="module")
def tables(stack):
    found = tables_of(stack)
    paths = [path for table in found.values() for path in table["grpc"]]
    paths += [path for table in found.values() for _, path in table["http"]]
    for listed in (*COMPATIBLE, *FOR_TRAINERS, *FOR_READERS, *PROBES, *SIGNING_IN):
        assert any(is_among(path, [listed]) for path in paths), f"{listed} was not discovered"
    return found


def passes_rpc(channel, route, headers):
    metadata = [(name.lower(), value) for name, value in headers.items()]
    with pytest.raises(grpc.RpcError) as failure:
        list(channel.unary_stream(route)(NOT_A_MESSAGE, metadata=metadata, timeout=60))
    code = failure.value.code().name
    assert code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_ARGUMENT"), (route, code)
    return code == "INVALID_ARGUMENT"


def passes_route(address, tls, method, path, headers):
    connection = (
        HTTPSConnection(address, context=tls, timeout=60)
        if tls
        else HTTPConnection(address, timeout=60)
    )
    with closing(connection):
        connection.request(method, path, headers=headers)
        return connection.getresponse().status not in (401, 403)


def walk(tables, stack, addresses, tls=None):
    """Who gets past the guard, by process, port, method and path."""
    tokens = {role: stack.token(role) for role in ("reader", "trainer", "admin")}
    tokens["impostor"] = tokens["admin"][:-1]
    callers = {who: {"Authorization": f"Bearer {token}"} for who, token in tokens.items()}
    callers["nobody"] = {}
    context, admitted = tls and client_context(tls), {}
    for process, table in tables.items():
        for port in {"grpc", "results", "katib"} & {*addresses[process]}:
            if address := addresses[process][port]:
                with raw_grpc.channel(address, tls) as channel:
                    for route in table["grpc"]:
                        admitted[process, port, "RPC", route] = {
                            who for who in callers if passes_rpc(channel, route, callers[who])
                        }
        address = addresses[process]["http"]
        for registered, path in table["http"]:
            for method in ("GET", "POST", "DELETE") if registered == "*" else [registered]:
                admitted[process, "http", method, path] = {
                    who
                    for who in callers
                    if passes_route(address, context, method, path, callers[who])
                }
    return admitted


def check(admitted, *, compatible_are_open):
    assert admitted == {
        (process, port, method, path): entitled(
            process, method, path, compatible_are_open=compatible_are_open
        )
        for process, port, method, path in admitted
    }


@contextmanager
def beyond_loopback(stack, names):
    """The five again, with a store of their own and no bus."""
    variables = {
        "TRIMTAB_MONGO_URL": stack.mongo_url,
        "TRIMTAB_MONGO_DATABASE": "beyond",
        "TRIMTAB_NATS_URL": f"nats://127.0.0.1:{free_port()}",
        # Loopback, in a spelling that they do not recognise, so they act as on any other address.
        "TRIMTAB_LISTEN_HOST": "127.1",
    }
    addresses = {}
    with ExitStack() as running:
        for name in names:
            uses = {"http", "grpc", "results", "katib"} & {*stack.process(name)}
            ports = {use: free_port() for use in uses}
            flags = [f"--{use}-port={port}" for use, port in ports.items()]
            running.enter_context(stack.spawn(Path(TRIMTAB).with_name(name), *flags, env=variables))
            addresses[name] = {use: f"127.0.0.1:{port}" for use, port in ports.items()}
        wait_for(lambda: all(service_checks(a["http"]).get("serving") for a in addresses.values()))
        yield addresses


def test_on_loopback(tables, stack):
    processes = processes_of(stack)
    assert {*tables} == {name for name, process in processes.items() if process["http"]}
    check(walk(tables, stack, processes), compatible_are_open=True)


def test_beyond_loopback(tables, stack):
    with beyond_loopback(stack, tables) as addresses:
        check(walk(tables, stack, addresses), compatible_are_open=False)


def test_with_mutual_tls(tables, secured):
    processes = processes_of(secured)
    check(walk(tables, secured, processes, secured.client_tls), compatible_are_open=True)
    without_certificate = walk(tables, secured, processes, trimtab.Tls(secured.authority.file))
    assert {path for (*_, path), who in without_certificate.items() if who} == {*PROBES}
