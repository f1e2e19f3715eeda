"""A service's life, from its flags to its exit status.

A service's `__main__` calls `run` with a function that declares its parts on a `Service`:

    def assemble(service: Service[SwitchSettings]) -> None:
        switches = Switches(service.store)
        service.rpc.add(SwitchApi(switches))
        service.consume("job", {"job.deleted": switches.on_job_deleted})
        service.every(1, "expiry", switches.expire)
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Generic

from trimtab_core.access.roles import Role
from trimtab_core.errors import TrimtabError, UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH, ServiceInfo
from trimtab_core.rpc.link import Link
from trimtab_runtime.access.admission import Admission
from trimtab_runtime.access.api import TokensApi
from trimtab_runtime.access.audit import Audit
from trimtab_runtime.access.named_tokens import NamedTokens
from trimtab_runtime.access.service_accounts import review_token
from trimtab_runtime.access.tokens import Tokens
from trimtab_runtime.delivery.bus import OUR_CONSUMERS, Bus
from trimtab_runtime.delivery.consumer import Consumer, EventHandler
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.delivery.erasure import DELETIONS, TOPICS
from trimtab_runtime.delivery.operations import Operations
from trimtab_runtime.delivery.outbox import Relay
from trimtab_runtime.disk import Disk
from trimtab_runtime.events import Event, subject_filter
from trimtab_runtime.kubernetes import Kubernetes
from trimtab_runtime.process import run_process
from trimtab_runtime.servers.http import HttpServer
from trimtab_runtime.servers.rpc import RpcServer
from trimtab_runtime.settings import Settings
from trimtab_runtime.store import Store
from trimtab_runtime.store.leases import Leadership
from trimtab_runtime.tasks import Tasks, Work
from trimtab_runtime.telemetry import trace_headers

log = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 0.5
# The services may share a job's cores, so a store that no call waits for is pinged less often.
_IDLE_PING_SECONDS = 2.0
_SLOW_PING_SECONDS = 0.25
_STORE_IS_SILENT = "MongoDB does not answer; try again when it is back"
_LAST_EVENTS_SECONDS = 2.0
_TOKENS_SECONDS = 1.0


class Service(Generic[Settings]):
    def __init__(self, info: ServiceInfo, settings: Settings) -> None:
        self.info = info
        self.settings = settings
        retention = timedelta(days=settings.event_retention_days)
        self.store = Store(
            settings.mongo_url.get_secret_value(),
            settings.mongo_database,
            prefix=info.short_name,
            service_name=info.name,
        )
        self._named_tokens, audit = NamedTokens(self.store), Audit(self.store)
        self.tokens = Tokens(
            settings.secrets_dir, allow_open=settings.allows_open_apis, named=self._named_tokens
        )
        self.bus = Bus(
            settings.nats_url.get_secret_value(),
            info.name,
            retention,
            settings.nats_tls,
            replicas=settings.event_replicas,
            max_bytes=settings.max_events_size,
        )
        self.rpc = RpcServer(settings, self.tokens, audit)
        self.http = HttpServer(settings, self.tokens, self._checks)
        # The two servers share one event loop.
        self.http.fairness = self.rpc.fairness
        self.tasks = Tasks()
        # None unless the settings turn it on.
        self.kubernetes = Kubernetes(info.name) if settings.kubernetes else None
        self._leases = self.store.collection("leaders")
        self._leaderships: dict[str, Leadership] = {}
        self._dead_letters = DeadLetters(self.store)
        self._relay = Relay(self.store, self.bus, self._dead_letters, retention)
        disk = Disk(settings, self.store, self.bus, self._relay)
        self._handlers: dict[str, dict[str, EventHandler]] = {}
        self._background: list[tuple[str, Work]] = []
        self._stop_hooks: list[Work] = []
        self._links: list[Link] = []
        self._serving = False
        self._next_idle_ping = 0.0
        self.rpc.add(Operations(self.bus, self._dead_letters, disk.uses, self.store))
        self.rpc.add(TokensApi(self._named_tokens, audit))
        self.every(_TOKENS_SECONDS, "copy of the tokens", self._named_tokens.refresh)
        self.every(_TOKENS_SECONDS, "end of revoked streams", self.rpc.end_revoked_streams)
        self.background("bus connection", self.bus.connect)
        self.background("outbox", self._relay.collect_forever)
        self.background("event relay", self._relay.publish_forever)
        self.as_leader("disk", disk.trim_bulk_forever, disk.trim_events_forever)
        self.http.add_metrics(disk.gauges)
        self._consume("deleted", DELETIONS, dict.fromkeys(TOPICS, self._relay.erase))
        self.every(_HEALTH_CHECK_SECONDS, "health", self._check_health)
        # These are the two services that a launcher calls.
        if self.kubernetes and info in (COLLECTOR, SWITCH):
            self.tokens.review = partial(review_token, self.kubernetes)
        if self.kubernetes and not settings.allows_open_apis:
            admission = Admission(self.kubernetes)
            self.tokens.admission = admission.admit
            # The collector has no compatible API, so it need not know who calls.
            for watch in () if info is COLLECTOR else admission.work:
                self.background("watch of callers", watch)

    def background(self, name: str, work: Work) -> None:
        """Run `work` once the store is ready, and again whenever it raises."""
        self._background.append((name, work))

    def every(self, seconds: float, name: str, work: Work) -> None:
        async def repeat() -> None:
            while True:
                await work()
                await asyncio.sleep(seconds)

        self.background(name, repeat)

    def as_leader(self, name: str, *work: Work) -> None:
        """Like `background`, on one replica at a time. Work of one name has the same leader.

        It is cancelled when the lead is lost, and started again when the lead is won.
        """
        if name not in self._leaderships:
            term = timedelta(seconds=self.settings.lease_seconds)
            self._leaderships[name] = Leadership(self._leases, name, term)
            self.background(f"lease of {name}", self._leaderships[name].run)
        self._leaderships[name].work += work

    def consume(self, topic: str, handlers: Mapping[str, EventHandler]) -> None:
        """Handle a topic's events, each on one of the service's replicas.

        Handlers that several calls give for one type run in that order, and are retried together.
        """
        if topic not in self._handlers:
            self._consume(topic, subject_filter(topic), self._handlers.setdefault(topic, {}))
        known = self._handlers[topic]
        for kind, handler in handlers.items():
            known[kind] = partial(_in_turn, known[kind], handler) if kind in known else handler

    def _consume(self, name: str, subjects: str, handlers: Mapping[str, EventHandler]) -> None:
        durable = f"{OUR_CONSUMERS}{self.info.short_name}-{name}"
        consumer = Consumer(self.bus, self._dead_letters, durable, subjects, handlers)
        self.background(f"consumer of {name} events", consumer.run)

    def on_every_replica(self, event_type: str, handler: EventHandler) -> None:
        """Handle new events on each replica, at best effort: one may be missed."""

        async def notice(payload: bytes) -> None:
            with suppress(TrimtabError):
                await handler(Event.from_json(payload))

        subjects = subject_filter(event_type)
        self.background(f"listener for {event_type}", lambda: self.bus.listen(subjects, notice))

    def on_stop(self, hook: Work) -> None:
        """Run `hook` after the drain, while the store and the background tasks still work."""
        self._stop_hooks.append(hook)

    def link(self, other: ServiceInfo) -> Link:
        """A connection to another service, which carries the current trace."""
        link = Link(
            other,
            lambda: self.tokens.of(Role.ADMIN),
            tls=self.settings.tls,
            headers=trace_headers,
        )
        self._links.append(link)
        return link

    async def serve(self, stop: asyncio.Event) -> None:
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.store.close)
            cleanup.push_async_callback(self.bus.close)
            if self.kubernetes:
                cleanup.push_async_callback(self.kubernetes.close)
            for link in self._links:
                cleanup.callback(link.close)
            cleanup.push_async_callback(self.http.close)
            await self.http.start()
            if not await self._prepare_store(stop):
                return
            cleanup.push_async_callback(self._publish_last_events)
            cleanup.push_async_callback(self.tasks.close)
            self.bus.on_refusal = stop.set
            await self.rpc.start()
            for name, work in self._background:
                self.tasks.supervise(name, work)
            for hook in self._stop_hooks:
                cleanup.push_async_callback(hook)
            self._serving = True
            self.rpc.set_healthy(True)
            log.info("serving on %s:%d", self.settings.listen_host, self.settings.grpc_port)
            await stop.wait()
            log.info("stopping")
            self._serving = False
            await self.rpc.drain()
        if self.bus.refusal:
            raise self.bus.refusal

    async def _prepare_store(self, stop: asyncio.Event) -> bool:
        while not stop.is_set():
            try:
                await self.store.prepare()
                await self._named_tokens.refresh()
            except UnavailableError as error:
                # Only the driver's own text tells a refused certificate from a server that is down.
                cause = str(error.__cause__ or error).partition(" (configured timeouts")[0]
                cure = "if it is up, check the login and the TLS options in TRIMTAB_MONGO_URL"
                log.warning("waiting to start: MongoDB: %s; %s", cause, cure)
                await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            else:
                return True
        return False

    async def _publish_last_events(self) -> None:
        """Try briefly to empty the outboxes. Whatever is left goes out after the next start."""
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(_LAST_EVENTS_SECONDS):
                await self._relay.collect()
                await self._relay.publish()

    async def _check_health(self) -> None:
        """Ping MongoDB. If it is silent, fail the calls that wait, before their callers give up."""
        was_healthy, now = self.store.healthy, time.monotonic()
        if was_healthy and not self.rpc.has_calls and now < self._next_idle_ping:
            return
        self._next_idle_ping = now + _IDLE_PING_SECONDS
        async with asyncio.TaskGroup() as group:
            check = group.create_task(self.store.check_health())
            while not (await asyncio.wait([check], timeout=_SLOW_PING_SECONDS))[0]:
                self.rpc.fail_calls(_STORE_IS_SILENT, due_within=3 * _SLOW_PING_SECONDS)
        if was_healthy and not self.store.healthy:
            self.rpc.fail_calls(_STORE_IS_SILENT)
        self.rpc.set_healthy(self.store.healthy)

    def _checks(self) -> dict[str, bool]:
        return {"serving": self._serving, "mongodb": self.store.healthy, "nats": self.bus.connected}


async def _in_turn(first: EventHandler, second: EventHandler, event: Event) -> None:
    await first(event)
    await second(event)


def run(
    info: ServiceInfo, settings_type: type[Settings], assemble: Callable[[Service[Settings]], None]
) -> None:
    """Serve until SIGTERM or SIGINT. Exits with 2 for a bad setting and 1 if it cannot start."""

    async def serve(settings: Settings, stop: asyncio.Event) -> None:
        service = Service(info, settings)
        assemble(service)
        await service.serve(stop)

    run_process(info.name, settings_type, serve)
