"""The shipped compose files, as a project apart from any that the developer runs."""

import base64
import json
import os
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.deployed import START_SECONDS, output_of

NAME = "trimtab-test"
DOCKER_RUNNER = "docker-compose.docker-runner.yml"
PROMETHEUS = "http://127.0.0.1:9090"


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

    def ask_prometheus(self, path, **query):
        """Logs in as docs/deployment.md says."""
        file = "/run/secrets/trimtab/prometheus-password"
        password = self("exec", "-T", "metrics-collector", "cat", file).strip()
        login = base64.b64encode(f"trimtab:{password}".encode()).decode()
        url = f"{PROMETHEUS}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        request = urllib.request.Request(url, headers={"Authorization": f"Basic {login}"})
        with urllib.request.urlopen(request) as answer:
            return json.load(answer)["data"]

    def query(self, expression):
        return self.ask_prometheus("query", query=expression)["result"]

    def containers(self):
        """What the engine says of each, by service."""
        found = json.loads(output_of("docker", "inspect", *self("ps", "--all", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}
