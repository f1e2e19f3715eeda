"""Real servers, on loopback. Without one a test is skipped, except in CI."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
import rattler

import trimtab
from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import wait_for
from trimtab_cli.local.health import service_checks

OPTIMIZER_SERVICE = (Path(TRIMTAB).with_name("optimizer-service"),)


def _missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def pushgateway():
    found = shutil.which("prometheus-pushgateway") or shutil.which("pushgateway")
    return found or _missing("needs Debian's prometheus-pushgateway")


def seaweedfs():
    """From the PATH, or else fetched once from conda-forge."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "trimtab")
    program = Path(shutil.which("weed") or cache / "seaweedfs-4" / "weed")

    async def install(work):
        records = await rattler.solve(
            ["conda-forge"],
            ["seaweedfs 4.*"],
            gateway=rattler.Gateway(cache_dir=work / "downloads"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, work / "prefix", work / "downloads", show_progress=False)
        (work / "prefix/bin/weed").rename(program)

    if not program.exists():
        try:
            program.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=program.parent) as work:
                asyncio.run(install(Path(work)))
        except Exception as error:  # rattler's errors share no base class
            _missing(f"cannot fetch SeaweedFS from conda-forge: {error}")
    return program


@contextmanager
def running(command, folder, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    with (
        Path(folder, "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def own_optimizer(stack, command=OPTIMIZER_SERVICE, **settings):
    """An optimizer-service with its own database. Yields a client, and its HTTP address."""
    ports = {
        f"TRIMTAB_{use}_PORT": str(free_port()) for use in ("GRPC", "HTTP", "RESULTS", "KATIB")
    }
    environment = {
        "TRIMTAB_MONGO_URL": stack.mongo_url,
        "TRIMTAB_NATS_URL": stack.nats_url,
        "TRIMTAB_MONGO_DATABASE": uuid.uuid4().hex,
    }
    grpc, http = (f"127.0.0.1:{port}" for port in list(ports.values())[:2])
    with stack.spawn(*command, env={**environment, **ports, **settings}):
        wait_for(lambda: all(service_checks(http).values() or [False]))
        with trimtab.Client(addresses={"optimizer": grpc}, token=stack.token()) as client:
            yield client, http


def request(address, path, body=None, token=None):
    """POST if there is a body. Returns the status and the text."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with closing(HTTPConnection(address, timeout=60)) as server:
        server.request("GET" if body is None else "POST", path, data, headers)
        reply = server.getresponse()
        return reply.status, reply.read().decode()
