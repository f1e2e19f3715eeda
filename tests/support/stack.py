"""The whole suite with real MongoDB and NATS, started as a user starts it."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import trimtab
from tests.support.waiting import wait_for
from trimtab_cli.local.health import service_checks
from trimtab_core.rpc.discovery import SERVICES

TRIMTAB = str(Path(sys.executable).with_name("trimtab"))
_FOREIGN = ("TRIMTAB_", "OTEL_", "SLURM_", "TORCHELASTIC_", "MINDX_", "RANK", "WORLD_SIZE")
# A busy test machine really does slow jobs down, and most tests count spans and switch changes.
_ONLY_ASKED_TRACES = {"TRIMTAB_AUTO_TRACE": "off"}
# There, a service that is slow to answer is not down.
_PATIENT_CONSOLE = {"TRIMTAB_CONSOLE_PATIENCE_SECONDS": "60"}


class Shell:
    """Runs commands with these variables, and none of the developer's own for Trimtab."""

    def __init__(self, **variables):
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        self.environment |= _ONLY_ASKED_TRACES | variables

    def cli(self, *arguments, status=0, env=None, **options):
        """Run a command to its end. `status=None` accepts any exit status."""
        done = subprocess.run(
            [TRIMTAB, *map(str, arguments)],
            env={**self.environment, **(env or {})},
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def json(self, *arguments, **options):
        words = list(arguments)
        words.insert(words.index("--") if "--" in words else len(words), "--json")
        return json.loads(self.cli(*words, **options).stdout)

    @contextmanager
    def spawn(self, *command, env=None, **options):
        """Run any program in this stack's environment. Its process group ends with the block."""
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
        with subprocess.Popen(
            list(map(str, command)),
            env={**self.environment, **(env or {})},
            start_new_session=True,
            **options,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


class Stack(Shell):
    """`settings` are variables for the services, such as TRIMTAB_LOST_AFTER_SECONDS."""

    def __init__(self, home, **settings):
        super().__init__(**{"TRIMTAB_HOME": str(home), **_PATIENT_CONSOLE, **settings})
        self.home = Path(home)

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *exception):
        self.down()

    def up(self):
        self.cli("up", "--detach", "--free-ports")

    def down(self):
        self.cli("down")

    @contextmanager
    def replica(self, name, *flags, env=None):
        """One more process of a service, on the same store and bus. Yields it and its address."""
        ports = [free_port(), free_port()]
        others = {s.address_variable: self.address(s.name) for s in SERVICES}
        servers = {"TRIMTAB_MONGO_URL": self.mongo_url, "TRIMTAB_NATS_URL": self.nats_url}
        command = [Path(TRIMTAB).with_name(name), "--grpc-port", ports[0], "--http-port", ports[1]]
        with self.spawn(*command, *flags, env={**others, **servers, **(env or {})}) as process:
            wait_for(lambda: all(service_checks(f"127.0.0.1:{ports[1]}").values() or [False]))
            yield process, f"127.0.0.1:{ports[0]}"
            process.terminate()
            process.wait()

    def process(self, name):
        """Its pid, restarts and addresses."""
        return json.loads((self.home / "run/state.json").read_text())["processes"][name]

    def address(self, name, use="grpc"):
        return self.process(name)[use]

    def token(self, role="admin"):
        return (self.home / "secrets" / f"{role}-token").read_text().strip()

    @property
    def mongo_url(self):
        return f"mongodb://{quote(self.address('mongodb', 'address'), safe='')}"

    @property
    def nats_url(self):
        """The services' own login, which may publish."""
        password = (self.home / "secrets/nats-trimtab-password").read_text().strip()
        return f"nats://trimtab:{password}@{self.address('nats', 'address')}"

    def new_token(self, role, *namespaces, name=None):
        """The secret of a new named token. With no namespaces, it reaches all."""
        with self.client() as admin:
            name = name or f"{role}-{secrets.token_hex(4)}"
            return admin.create_token(name, role, namespaces).token

    def client(self, role="admin", client_type=trimtab.Client, *, token=None):
        addresses = {service.short_name: self.address(service.name) for service in SERVICES}
        return client_type(addresses=addresses, token=token or self.token(role))

    def log(self, name):
        return (self.home / "logs" / f"{name}.log").read_text()

    def wait_until_healthy(self):
        wait_for(lambda: self.cli("status", status=None).returncode == 0)

    def kill(self, name):
        """SIGKILL a process, and return once its successor is well."""
        pid = self.process(name)["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: self.process(name)["pid"] not in (pid, None))
        self.wait_until_healthy()

    @contextmanager
    def without(self, *names, by=signal.SIGKILL):
        """Kill these processes and keep them down for the block, by freezing their supervisor."""
        supervisor = json.loads((self.home / "run/state.json").read_text())["pid"]
        pids = {name: self.process(name)["pid"] for name in names}
        os.kill(supervisor, signal.SIGSTOP)
        try:
            for pid in pids.values():
                os.kill(pid, by)
                wait_for(lambda pid=pid: has_ended(pid))
            yield
        finally:
            os.kill(supervisor, signal.SIGCONT)
        wait_for(lambda: all(self.process(n)["pid"] not in (p, None) for n, p in pids.items()))
        self.wait_until_healthy()

    @contextmanager
    def frozen(self, name):
        pid = self.process(name)["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)


def free_port():
    """A port below those that the kernel gives out, so that nothing takes it before its server."""
    while True:
        port = 12_000 + secrets.randbelow(8_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def has_ended(pid):
    """True for a zombie too, once its last thread has gone."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    return "State:\tZ" in status and "Threads:\t1\n" in status
