"""What runs on one machine: each process's command, environment and addresses."""

import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from trimtab_cli.local import programs
from trimtab_cli.local.ports import HOST, Ports
from trimtab_core import tls
from trimtab_core.access import credentials
from trimtab_core.access.nats_logins import configure_nats
from trimtab_core.access.sign_in import CONSOLE, CONSOLE_PORT
from trimtab_core.errors import InvalidInputError
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import OPTIMIZER, SERVICES

MONGODB = "mongodb"
NATS = "nats"
# Names an address of this machine at which others that share the home can reach the services.
SHARE_VARIABLE = "TRIMTAB_SHARE"

# Further listeners, by service: each flag with its default port.
_EXTRA_PORTS: dict[str, dict[str, int]] = {OPTIMIZER.name: {"results": 6799, "katib": 6789}}
_NATS_PORT = 4222
# Linux allows 107 bytes for a socket's path.
_MAX_SOCKET_PATH_BYTES = 100
# These describe whoever happened to start the services, not the services.
_CALLER_VARIABLES = ("TRIMTAB_JOB", "TRIMTAB_RUN_ID", "TRIMTAB_TOKEN", "TRIMTAB_TOKEN_FILE")


@dataclass(frozen=True)
class Program:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    # What `status` shows: "grpc" and "http", or a server's "address".
    addresses: dict[str, str] = field(default_factory=dict)


def inherited_variables() -> dict[str, str]:
    """Our variables for the services, with absolute paths, since those run in the root folder."""
    variables = {name: v for name, v in os.environ.items() if name not in _CALLER_VARIABLES}
    for name, value in variables.items():
        if value and name.startswith("TRIMTAB_") and name.endswith("_FILE"):
            variables[name] = str(Path(value).absolute())
    return variables


def services_host() -> str:
    """Where the four services listen. NATS and the console stay on loopback."""
    host = os.environ.get(SHARE_VARIABLE) or HOST
    with socket.socket() as probe, suppress(OSError, TypeError):
        probe.bind((host, 0))
        if probe.getsockname()[0] != "0.0.0.0":
            return host
    raise InvalidInputError(
        f"{SHARE_VARIABLE}: {host[:300]!r} must be a name or an IPv4 address of this machine, "
        "which the others can reach"
    )


def check_tls() -> None:
    """Refuses TLS settings with which the services could not call each other, before any starts."""
    own = tls.from_variables(os.environ) or tls.Tls()
    tls.Listening(own, os.environ.get(tls.CLIENT_CA_FILE)).check_among_peers(services_host())


def plan_suite(home: Home, ports: Ports, cleanup: ExitStack) -> tuple[list[Program], list[Program]]:
    """Returns the servers, and the services that use them."""
    credentials.ensure_tokens(home)
    environment = inherited_variables()
    environment |= {"TRIMTAB_HOME": str(home.root), "TRIMTAB_SECRETS_DIR": str(home.secrets)}
    services, host = [], services_host()
    for service in SERVICES:
        defaults = {"grpc": service.grpc_port, "http": service.http_port}
        defaults |= _EXTRA_PORTS.get(service.name, {})
        chosen = {
            use: ports.reserve(port, service.name, host=host) for use, port in defaults.items()
        }
        environment[service.address_variable] = f"{host}:{chosen['grpc']}"
        command = [sys.executable, "-P", "-m", f"trimtab_{service.short_name}"]
        command += [f"--listen-host={host}", *(f"--{use}-port={n}" for use, n in chosen.items())]
        addresses = {use: f"{host}:{port}" for use, port in chosen.items()}
        services.append(Program(service.name, command, environment, addresses))
    # No client looks for the console at its default port, which Prometheus's Pushgateway has too.
    port = ports.reserve(CONSOLE_PORT, CONSOLE, any_will_do=True)
    command = [sys.executable, "-P", "-m", "trimtab_console"]
    command += [f"--listen-host={HOST}", f"--http-port={port}"]
    services.append(Program(CONSOLE, command, environment, {"http": f"{HOST}:{port}"}))
    servers = []
    if not programs.is_given("TRIMTAB_MONGO_URL"):
        server, environment["TRIMTAB_MONGO_URL"] = mongodb(home, cleanup)
        servers.append(server)
    if not programs.is_given("TRIMTAB_NATS_URL"):
        server, environment["TRIMTAB_NATS_URL"] = _nats(home, ports)
        servers.append(server)
    return servers, services


def mongodb(home: Home, cleanup: ExitStack) -> tuple[Program, str]:
    """MongoDB has no port and no password: its one socket is in a private folder."""
    path = home.run / "mongodb.sock"
    # Commas separate addresses for the server, and hosts for the driver.
    if len(bytes(path)) > _MAX_SOCKET_PATH_BYTES or "," in str(path):
        short = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-", dir="/tmp"))
        path = Path(short, path.name)
    command = [
        str(programs.mongod()),
        f"--dbpath={credentials.private_folder(home.root / MONGODB)}",
        f"--bind_ip={path}",
        "--nounixsocket",
        "--quiet",
        # The default is half the machine's memory, which belongs to the jobs.
        "--wiredTigerCacheSizeGB=0.5",
        "--setParameter=diagnosticDataCollectionEnabled=false",
    ]
    program = Program(MONGODB, command, mongodb_variables(os.environ), {"address": str(path)})
    return program, socket_url(str(path))


def mongodb_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Have glibc take the thread's one restartable sequence, which the last setting decides.

    MongoDB's tuning guide leaves that to its allocator, which then crashes on Linux 6.19 or later.
    """
    tunables = filter(None, [inherited.get("GLIBC_TUNABLES"), "glibc.pthread.rseq=1"])
    return {**inherited, "GLIBC_TUNABLES": ":".join(tunables)}


def socket_url(path: str) -> str:
    return f"mongodb://{quote(path, safe='')}"


def _nats(home: Home, ports: Ports) -> tuple[Program, str]:
    address = f"{HOST}:{ports.reserve(_NATS_PORT, NATS, any_will_do=True)}"
    config, url = configure_nats(home, address)
    store = credentials.private_folder(home.root / NATS)
    command = [str(programs.nats_server()), f"--config={config}", "--js", f"--store_dir={store}"]
    return Program(NATS, command, addresses={"address": address}), url
