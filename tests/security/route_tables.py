"""Prints every route that the five processes register, from the tables that they serve from."""

import asyncio
import importlib
import json
import sys
from unittest.mock import patch

from tests.support import ROOT
from tests.support.stack import free_port
from trimtab_console import routes, site
from trimtab_console.settings import ConsoleSettings
from trimtab_core.access.sign_in import CONSOLE
from trimtab_core.rpc.discovery import SERVICES
from trimtab_runtime.servers.http import HttpServer
from trimtab_runtime.service import Service


def tables_of(stack):
    servers = {"TRIMTAB_MONGO_URL": stack.mongo_url, "TRIMTAB_NATS_URL": stack.nats_url}
    with stack.spawn(sys.executable, "-m", __name__, env=servers, cwd=ROOT) as listing:
        return json.loads(listing.communicate()[0])


def http_routes(server):
    return [[route.method, route.resource.canonical] for route in server._app.router.routes()]


async def of_service(info):
    main = importlib.import_module(f"trimtab_{info.short_name}.__main__")
    with patch.object(main, "run") as run:
        main.main()
    _, settings_type, assemble = run.call_args.args
    ports = {name: free_port() for name in ("grpc_port", "results_port", "katib_port")}
    own = {name: port for name, port in ports.items() if name in settings_type.model_fields}
    service = Service(info, settings_type(**own))
    assemble(service)
    # Health and reflection are added last.
    await service.rpc.start()
    await service.rpc.drain()
    return {"grpc": sorted(service.rpc._routes), "http": http_routes(service.http)}


def of_console():
    """The page of a link takes no token at all, so only tests/console/test_roles.py tries it."""
    paths = {path for _, path in routes.ACCESS} - {routes.SHARED}
    paths |= {"/sign-in", "/sign-out", "/any/other"}
    paths |= {f"/static/{name}" for name in site._ASSET_TYPES}
    common = http_routes(HttpServer(ConsoleSettings(), None, dict))
    return {"grpc": [], "http": common + [["*", path] for path in sorted(paths)]}


async def main():
    tables = {info.name: await of_service(info) for info in SERVICES}
    print(json.dumps(tables | {CONSOLE: of_console()}))


if __name__ == "__main__":
    asyncio.run(main())
