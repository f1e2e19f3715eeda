"""Asks the Docker engine for a compose project's ports and tokens."""

import json

from trimtab_cli.remote.installation import PORTS, home_for, output_of, variables_for
from trimtab_core.access.credentials import ROLES
from trimtab_core.errors import UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR

_LABEL = "com.docker.compose"


def variables_of(project: str) -> dict[str, str]:
    ids = output_of(["docker", "ps", "--quiet", f"--filter=label={_LABEL}.project={project}"])
    running = json.loads(output_of(["docker", "inspect", *ids.split()])) if ids.strip() else []
    containers = {each["Config"]["Labels"][f"{_LABEL}.service"]: each for each in running}
    addresses = {}
    for process, port in PORTS.items():
        if process not in containers:
            raise UnavailableError(
                f"{process} is not running in the compose project {project!r}; "
                "run `docker compose up --wait`, or give another --project"
            )
        published = containers[process]["NetworkSettings"]["Ports"].get(f"{port}/tcp")
        if not published:
            raise UnavailableError(f"{process} does not publish port {port}; add it to its `ports`")
        host = published[0]["HostIp"]
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        addresses[process] = f"{host}:{published[0]['HostPort']}"
    cat = ["docker", "exec", containers[COLLECTOR.name]["Id"], "cat"]
    tokens = {role: output_of([*cat, f"/run/secrets/trimtab/{role}-token"]) for role in ROLES}
    return variables_for(home_for(f"compose-{project}"), addresses, tokens)
