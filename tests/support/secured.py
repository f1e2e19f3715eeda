"""The suite with mutual TLS throughout, on a MongoDB and a NATS that want that and a password."""

import json
import re
import secrets
import subprocess
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import quote, urlencode

import pymongo

import trimtab
from tests.support.certificates import Authority
from tests.support.stack import TRIMTAB, Stack, free_port
from tests.support.waiting import wait_for
from trimtab_cli.local import programs
from trimtab_cli.local.health import accepts_connections
from trimtab_core import tls
from trimtab_core.rpc.discovery import SERVICES


def get(address, path, files, **headers):
    connection = (
        HTTPSConnection(address, context=tls.client_context(files), timeout=60)
        if files
        else HTTPConnection(address, timeout=60)
    )
    with closing(connection):
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


@dataclass
class Running:
    process: subprocess.Popen
    grpc: str
    http: str
    log_file: Path

    def log(self):
        return self.log_file.read_text()

    def wait_for_words(self, pattern):
        def check():
            assert re.search(pattern, self.log(), re.IGNORECASE), self.log()[-1000:]
            return True

        wait_for(check, ignoring=AssertionError)


class SecuredStack(Stack):
    """Its commands have no TLS variable, as in a shell other than that of `trimtab up`."""

    def __init__(self, folder, **settings):
        super().__init__(folder / "home")
        self.folder = folder
        self.authority = Authority(folder / "authority")
        self.service_tls = self.authority.issue("service")
        self.client_tls = self.authority.issue("client", hosts="DNS:someone", uses="clientAuth")
        self.passwords = {server: f"{secrets.token_hex(12)}@/" for server in ("mongodb", "nats")}
        self._ports = {"mongodb": free_port(), "nats": free_port()}
        self._servers = ExitStack()
        own = self.service_tls
        self.settings = settings | {
            **tls.as_variables(own),
            tls.CLIENT_CA_FILE: str(own.ca_file),
            "TRIMTAB_MONGO_URL": self.mongo_url,
            "TRIMTAB_NATS_URL": self.nats_url,
            "TRIMTAB_NATS_CA_FILE": str(own.ca_file),
            "TRIMTAB_NATS_CERT_FILE": str(own.cert_file),
            "TRIMTAB_NATS_KEY_FILE": str(own.key_file),
        }

    def __enter__(self):
        with ExitStack() as servers:
            servers.enter_context(self._server("nats", self._nats_command()))
            servers.enter_context(self._server("mongodb", self._mongod_command()))
            with pymongo.MongoClient(self.mongo_url_with(login=False)) as first:
                first.admin.command(
                    "createUser", "trimtab", pwd=self.passwords["mongodb"], roles=["root"]
                )
            self.up()
            self._servers = servers.pop_all()
        return self

    def __exit__(self, *exception):
        with self._servers:
            self.down()

    def up(self):
        self.cli("up", "--detach", "--free-ports", env=self.settings)

    @property
    def mongo_url(self):
        return self.mongo_url_with()

    def mongo_url_with(self, *, login=True, host="127.0.0.1", **changes):
        options = {
            "tls": "true",
            "tlsCAFile": self.authority.file,
            "tlsCertificateKeyFile": self.authority.folder / "service.pem",
        }
        query = urlencode({k: v for k, v in (options | changes).items() if v}, quote_via=quote)
        user = f"trimtab:{quote(self.passwords['mongodb'], safe='')}@" if login else ""
        return f"mongodb://{user}{host}:{self._ports['mongodb']}/?{query}"

    @property
    def nats_url(self):
        password = quote(self.passwords["nats"], safe="")
        return f"tls://trimtab:{password}@127.0.0.1:{self._ports['nats']}"

    @property
    def addresses(self):
        """The variables of a client on another machine."""
        return {service.address_variable: self.address(service.name) for service in SERVICES}

    def client(self, role="admin", client_type=trimtab.Client):
        addresses = {service.short_name: self.address(service.name) for service in SERVICES}
        return client_type(addresses=addresses, token=self.token(role), tls=self.client_tls)

    @contextmanager
    def another_service(self, *flags, **changes):
        """One more switch-service, which is not waited for, with some variables changed."""
        ports = free_port(), free_port()
        log = self.folder / f"{ports[0]}.log"
        command = [Path(TRIMTAB).with_name("switch-service"), *flags]
        command += [f"--grpc-port={ports[0]}", f"--http-port={ports[1]}"]
        variables = self.addresses | self.settings | changes
        with log.open("w") as output, self.spawn(*command, env=variables, stderr=output) as process:
            yield Running(process, *(f"127.0.0.1:{port}" for port in ports), log)
        assert not any(password[:-2] in log.read_text() for password in self.passwords.values())

    @contextmanager
    def _server(self, name, command):
        with (
            (self.folder / f"{name}.log").open("w") as log,
            self.spawn(*command, stdout=log, stderr=subprocess.STDOUT),
        ):
            wait_for(lambda: accepts_connections(f"127.0.0.1:{self._ports[name]}"))
            yield

    def _mongod_command(self):
        (data := self.folder / "mongodb").mkdir()
        return [
            *(programs.mongod(), f"--dbpath={data}", f"--port={self._ports['mongodb']}"),
            *("--bind_ip=127.0.0.1", "--nounixsocket", "--auth", "--wiredTigerCacheSizeGB=0.25"),
            *("--tlsMode=requireTLS", f"--tlsCAFile={self.authority.file}"),
            f"--tlsCertificateKeyFile={self.authority.folder / 'service.pem'}",
        ]

    def _nats_command(self):
        files = {name: str(file) for name, file in vars(self.service_tls).items()}
        config = {
            "listen": f"127.0.0.1:{self._ports['nats']}",
            "authorization": {"user": "trimtab", "password": self.passwords["nats"]},
            "tls": {**files, "verify": True, "timeout": 30},
        }
        (file := self.folder / "nats.conf").write_text(json.dumps(config, indent=1))
        return [programs.nats_server(), f"--config={file}", "--js", f"--store_dir={self.folder}"]
