"""The services and their servers with no supervisor, so that a test decides what runs when."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack, closing, suppress

import nats
import pymongo

import trimtab
from tests.faults.balancer import Balancer
from tests.faults.relay import ANY_CALL, MONGODB_WRITE, NATS_WRITE, Relay
from tests.support.stack import Shell
from tests.support.tools import nats_for_clusters
from tests.support.waiting import wait_for
from trimtab_cli.local import programs
from trimtab_cli.local.health import service_checks
from trimtab_cli.local.ports import HOST, PortChoice, Ports
from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_core import linux
from trimtab_core.access import credentials
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import OPTIMIZER, SERVICES

SERVICE_ROLES = [service.name for service in SERVICES]
ROLES = [*SERVICE_ROLES, MONGODB, NATS]
# The far ends of a service's connections. Its clients include the other services.
CLIENTS = "clients"
PEERS = (MONGODB, NATS, CLIENTS)
LEASE_SECONDS = 9
_START_SECONDS = 120
_CLUSTER_STARTS = 4
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Node:
    """One process, which keeps its ports and its data from one start to the next."""

    def __init__(self, role, number, root, ports):
        self.role, self.name, self.ports = role, f"{role}-{number}", ports
        self.data, self.log = root / self.name, root / f"{self.name}.log"
        self.command = self.environment = self.process = None

    def start(self):
        self.data.mkdir(exist_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: linux.signal_when_parent_ends(signal.SIGKILL),
            )

    def end(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait(60)

    def erase(self):
        shutil.rmtree(self.data)

    def address(self, use):
        return f"{HOST}:{self.ports[use]}"

    def is_ready(self):
        assert self.process.poll() is None, f"{self.name} has ended by itself; see {self.log}"
        if self.role == MONGODB:
            hello = self.ask_mongodb("hello")
            return hello.get("isWritablePrimary") or hello.get("secondary")
        if self.role == NATS:
            return self.ask_nats("healthz").get("status") == "ok"
        return all(service_checks(self.address("http")).values() or [False])

    def leads(self):
        """Whether it is MongoDB's primary, or the leader of the stream."""
        if self.role == MONGODB:
            return self.ask_mongodb("hello").get("isWritablePrimary")
        return self.stream().get("cluster", {}).get("leader") == self.name

    def stream(self):
        accounts = self.ask_nats("jsz?streams=1&consumers=1").get("account_details") or [{}]
        return (accounts[0].get("stream_detail") or [{}])[0]

    def ask_mongodb(self, *command):
        options = {"directConnection": True, "timeoutMS": 5000, "serverMonitoringMode": "poll"}
        try:
            with pymongo.MongoClient(self.address("client"), **options) as server:
                return server.admin.command(*command)
        except pymongo.errors.PyMongoError:
            return {}

    def ask_nats(self, path):
        try:
            with _direct.open(f"http://{self.address('http')}/{path}", timeout=5) as reply:
                return json.load(reply)
        except OSError:
            return {}


class Installation(Shell):
    """One of each process; or two of each service behind balancers, and three of each server.

    With one of each, every connection of a service passes a relay. The members of a cluster tell
    clients their own addresses, which would lead around one.
    """

    def __init__(self, root, *, replicated, roles=ROLES, nats_server=None):
        super().__init__(TRIMTAB_HOME=str(root), TRIMTAB_LEASE_SECONDS=str(LEASE_SECONDS))
        self.home, self.replicated = root, replicated
        self.nodes, self._roles = {}, roles
        self._nats_server = (
            nats_server or (nats_for_clusters if replicated else programs.nats_server)()
        )
        self._addresses = {}
        # By a service's name and its peer.
        self.relays = {}
        self._ports = Ports(PortChoice.FREE)
        self._cleanup = ExitStack()
        self._background = []
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(self._ports))
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            cleanup.callback(self._stop_loop, thread)
            credentials.prepare_home(Home(self.home))
            credentials.ensure_tokens(Home(self.home))
            self._plan_mongodb()
            self._plan_nats()
            self._plan_services()
            self.nodes = {role: self.nodes[role] for role in self._roles}
            for node in self.nodes.get(NATS, ()):
                node.start()
                cleanup.callback(node.end)
            if self.replicated and NATS in self.nodes:
                self._form_nats_cluster()
            for node in self.all_nodes:
                if node.role != NATS:
                    node.start()
                    cleanup.callback(node.end)
            if self.replicated and MONGODB in self.nodes:
                self._initiate_replica_set()
            self.wait_until_healthy()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()
        # Each has set 200 MB aside.
        for node in self.nodes.get(MONGODB, ()):
            node.erase()

    @property
    def all_nodes(self):
        return [node for nodes in self.nodes.values() for node in nodes]

    def in_background(self, work):
        """Run a coroutine on the loop that the balancers use. Returns its future."""
        self._background.append(asyncio.run_coroutine_threadsafe(work, self._loop))
        return self._background[-1]

    def keep(self, resource):
        """Enter a context that lasts as long as the installation."""
        return self._cleanup.enter_context(resource)

    def address(self, name, use="grpc"):
        return self._addresses[name] if use == "grpc" else self.nodes[name][-1].address(use)

    def token(self, role="admin"):
        return Home(self.home).token_file(role).read_text().strip()

    def client(self, client_type=trimtab.Client):
        addresses = {service.short_name: self.address(service.name) for service in SERVICES}
        return client_type(addresses=addresses, token=self.token())

    def leader(self, role):
        return wait_for(lambda: [node for node in self.nodes[role] if node.leads()])[0]

    def nats_version(self):
        return self.nodes[NATS][0].ask_nats("varz")["version"]

    def wait_until_healthy(self):
        for node in self.all_nodes:
            wait_for(node.is_ready, seconds=_START_SECONDS, pause=0.2)

    def _add(self, role, count, *uses):
        self.nodes[role] = [
            Node(role, number, self.home, {use: self._ports.reserve(0, role) for use in uses})
            for number in range(count if self.replicated else 1)
        ]
        return self.nodes[role]

    def _plan_mongodb(self):
        nodes = self._add(MONGODB, 3, "client")
        for node in nodes:
            node.command = [programs.mongod(), f"--dbpath={node.data}", f"--bind_ip={HOST}"]
            node.command += [f"--port={node.ports['client']}", "--nounixsocket", "--quiet"]
            node.command += ["--wiredTigerCacheSizeGB=0.25", "--setParameter=enableTestCommands=1"]
            node.command += ["--setParameter=diagnosticDataCollectionEnabled=false"]
            if self.replicated:
                node.command += ["--replSet=trimtab", "--oplogSize=200"]
                node.command += ["--setParameter=shutdownTimeoutMillisForSignaledShutdown=1000"]
        self.mongo_url = f"mongodb://{','.join(node.address('client') for node in nodes)}/"
        self.mongo_url += "?replicaSet=trimtab" if self.replicated else ""

    def _initiate_replica_set(self):
        nodes = self.nodes[MONGODB]
        members = [{"_id": n, "host": node.address("client")} for n, node in enumerate(nodes)]
        # Elections are quicker than the default 10 s, to fit more of them in.
        timing = {"electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500}
        config = {"_id": "trimtab", "members": members, "settings": timing}
        for node in nodes:
            wait_for(lambda node=node: node.ask_mongodb("hello"), seconds=_START_SECONDS)
        wait_for(lambda: nodes[0].ask_mongodb("replSetInitiate", config) or nodes[0].leads())

    def _plan_nats(self):
        nodes = self._add(NATS, 3, "client", "http", "cluster")
        routes = ",".join(f"nats://{node.address('cluster')}" for node in nodes)
        for node in nodes:
            node.command = [self._nats_server, "--js", f"--store_dir={node.data}"]
            node.command += [f"--addr={HOST}", f"--port={node.ports['client']}"]
            node.command += [f"--http_port={node.ports['http']}", f"--name={node.name}"]
            if self.replicated:
                node.command += ["--cluster_name=trimtab", f"--routes={routes}"]
                node.command += [f"--cluster=nats://{node.address('cluster')}"]
        self.nats_url = ",".join(f"nats://{node.address('client')}" for node in nodes)

    def _form_nats_cluster(self):
        """About one new cluster in twenty leaves a server out of its metadata group for good."""
        for _ in range(_CLUSTER_STARTS):
            with suppress(AssertionError):
                # The server that is left out may never say that it is ready.
                wait_for(lambda: all(node.is_ready() for node in self.nodes[NATS]), seconds=30)
                wait_for(
                    lambda: self.in_background(_place_three_copies(self.nats_url)).result(),
                    ignoring=(nats.errors.Error, TimeoutError),
                    seconds=15,
                    pause=0.5,
                )
                return
            for node in self.nodes[NATS]:
                node.end()
                node.erase()
            for node in self.nodes[NATS]:
                node.start()
        raise AssertionError(f"NATS forms no cluster; see the logs in {self.home}")

    def _plan_services(self):
        for service in SERVICES:
            nodes = self._add(service.name, 2, "grpc", "http")
            if self.replicated:
                port = self._ports.reserve(0, service.name)
                self.in_background(Balancer(nodes).serve(port))
            else:
                port = self._relay(service, CLIENTS, nodes[0].ports["grpc"], ANY_CALL).port
            self._addresses[service.name] = f"{HOST}:{port}"
            self.environment[service.address_variable] = f"{HOST}:{port}"
        servers = {"TRIMTAB_MONGO_URL": self.mongo_url, "TRIMTAB_NATS_URL": self.nats_url}
        servers["TRIMTAB_EVENT_REPLICAS"] = str(len(self.nodes[NATS]))
        for service in SERVICES:
            if not self.replicated:
                servers |= self._relayed_servers(service)
            for node in self.nodes[service.name]:
                uses = ("grpc", "results", "katib") if service is OPTIMIZER else ("grpc",)
                node.command = [sys.executable, "-P", "-m", f"trimtab_{service.short_name}"]
                node.command += [f"--{use}-port={node.ports['grpc']}" for use in uses]
                node.command += [f"--http-port={node.ports['http']}"]
                node.environment = self.environment | servers

    def _relayed_servers(self, service):
        mongodb, bus = (
            self._relay(service, role, self.nodes[role][0].ports["client"], write).address
            for role, write in ((MONGODB, MONGODB_WRITE), (NATS, NATS_WRITE))
        )
        return {"TRIMTAB_MONGO_URL": f"mongodb://{mongodb}/", "TRIMTAB_NATS_URL": f"nats://{bus}"}

    def _relay(self, service, peer, server_port, write):
        relay = Relay(self._ports.reserve(0, service.name), server_port, write)
        self.relays[service.name, peer] = relay
        self.in_background(relay.serve())
        return relay

    def _stop_loop(self, thread):
        async def cancel_all():
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)

        self.in_background(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        thread.join()
        self._loop.close()


async def _place_three_copies(url):
    async with await nats.connect(url.split(",")) as connection:
        await connection.jetstream().add_stream(name="probe", num_replicas=3)
        return await connection.jetstream().delete_stream("probe")
