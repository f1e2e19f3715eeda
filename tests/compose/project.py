"""The shipped compose files, as a project apart from any that the developer runs."""

import json
import os
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.deployed import START_SECONDS, output_of

NAME = "trimtab-test"
DOCKER_RUNNER = "docker-compose.docker-runner.yml"


def query(expression):
    """Asks the project's Prometheus."""
    url = "http://127.0.0.1:9090/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    with urllib.request.urlopen(url) as answer:
        return json.load(answer)["data"]["result"]


class Project:
    def __init__(self):
        has_plugin = output_of("docker", "compose", "version", check=False).startswith("Docker")
        assert has_plugin or shutil.which("docker-compose"), "Docker Compose is not installed"
        self._program = ["docker", "compose"] if has_plugin else ["docker-compose"]
        socket = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
        self._environment = {"DOCKER_SOCKET": str(socket), **os.environ}
        if socket.exists():
            self._environment.setdefault("DOCKER_GID", str(socket.stat().st_gid))
        self._overrides, self._variables = (), {}

    def __call__(self, *arguments, **options):
        files = [f"--file={file}" for file in ("docker-compose.yml", *self._overrides)]
        command = [*self._program, f"--project-name={NAME}", *files, *arguments]
        return output_of(*command, env=self._environment | self._variables, **options)

    def up(self, *overrides, **variables):
        self._overrides, self._variables = overrides, variables
        self("up", "--no-build", "--wait", f"--wait-timeout={START_SECONDS}")

    def remove(self):
        self._overrides = (DOCKER_RUNNER,)
        self("down", "--volumes", "--remove-orphans", "--timeout=1")

    def containers(self):
        """What the engine says of each, by service."""
        found = json.loads(output_of("docker", "inspect", *self("ps", "--all", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}
