"""The gRPC server: tokens, the size limit, statuses, traces, health, reflection and the drain."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from grpclib import GRPCError, Status
from grpclib.const import Handler
from grpclib.events import RecvMessage, listen
from grpclib.exceptions import StreamTerminatedError
from grpclib.health.check import ServiceStatus
from grpclib.health.service import Health
from grpclib.health.v1 import health_pb2
from grpclib.metadata import Deadline
from grpclib.reflection.service import ServerReflection
from grpclib.server import Handler as ConnectionHandler
from grpclib.server import Server, Stream

from trimtab_core import tls
from trimtab_core.access import acting
from trimtab_core.errors import (
    AccessDeniedError,
    OverloadedError,
    TrimtabError,
    UnauthenticatedError,
    UnavailableError,
)
from trimtab_core.masking import mask_text
from trimtab_core.messages import native_class
from trimtab_core.rpc import wire
from trimtab_protos.google_proto_descriptor_pool import default_google_proto_descriptor_pool
from trimtab_runtime.access import Identity, Rule, caller
from trimtab_runtime.access.audit import Audit, Change, current_change, is_recorded, subject_of
from trimtab_runtime.access.identity import set_caller
from trimtab_runtime.access.rules import HARMLESS, rule_of
from trimtab_runtime.access.tokens import Credentials, Tokens, require_certificate
from trimtab_runtime.fairness import Fairness, Room, team_of
from trimtab_runtime.process import cannot_listen
from trimtab_runtime.servers.call_spans import call_span, describe_request
from trimtab_runtime.servers.intake import Intake, RequestCodec, limited
from trimtab_runtime.settings import ServiceSettings
from trimtab_runtime.telemetry import Timer, meter

log = logging.getLogger(__name__)
_timer = Timer("rpc", "Unary gRPC calls")
_shed = meter.create_counter("trimtab_rpc_shed", description="Calls refused for overload.")

_HEALTH_SERVICE = "grpc.health.v1.Health"
_STOPPING = "the service is stopping; try again"
default_google_proto_descriptor_pool.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)

# grpclib sweeps up after every tenth call of a connection, and walks all connections after every
# tenth new one. With 10,000 of them, that keeps 100,000 finished calls and takes a tenth of a core.
ConnectionHandler.__gc_interval__ = 1
Server.__gc_interval__ = 200

# The route of the current call.
_route: ContextVar[str] = ContextVar("route")


class Servicer(Protocol):
    def __mapping__(self) -> Mapping[str, Handler]: ...


@dataclass(frozen=True, eq=False)
class _Routes:
    """A servicer, as grpclib sees one."""

    handlers: Mapping[str, Any]

    def __mapping__(self) -> Mapping[str, Handler]:
        return self.handlers


class RpcServer:
    def __init__(self, settings: ServiceSettings, tokens: Tokens, audit: Audit) -> None:
        self._audit = audit
        self.rules: dict[str, Rule] = {}
        self._settings = settings
        self._tokens = tokens
        self._intake = Intake(settings.max_message_bytes)
        self.fairness = Fairness()
        # Says of a route that its handler now decides which of its calls wait for their turn.
        self.takes_own_turn: Callable[[str], bool] = lambda route: False
        # Hears of each unary call that is shed because the whole service is full.
        self.on_full: Callable[[], None] = lambda: None
        self._rooms = {
            setting: Room(getattr(settings, setting), _busy(setting, "your team's"))
            for setting in ("max_calls", "max_streams")
        }
        self._servicers: list[Servicer] = []
        self._routes: dict[str, Handler] = {}
        self._health_names = {_HEALTH_SERVICE}
        self._ports = [settings.grpc_port]
        self._servers: list[Server] = []
        self._status = ServiceStatus()
        self._unary_calls: dict[asyncio.Task[Any], Deadline | None] = {}
        self._streams: dict[asyncio.Task[Any], Deadline | None] = {}
        # On what grounds each open stream was let in.
        self._admitted: dict[asyncio.Task[Any], tuple[Credentials, str, Identity]] = {}
        # The error for each time that we have cancelled a call.
        self._why_failed: WeakKeyDictionary[asyncio.Task[Any], list[TrimtabError]] = (
            WeakKeyDictionary()
        )
        self._draining = False

    def add(
        self,
        servicer: Servicer,
        *,
        native_requests: Collection[str] = (),
        health_names: Collection[str] = (),
    ) -> None:
        """Serve a generated `...Base` subclass. Methods are named as in the .proto file.

        A method serves only admins, unless its `@allow` says otherwise.

        The methods in `native_requests` get their request as a class of `trimtab_protos.native`.
        Any method may reply with such a message, or with encoded bytes.
        """
        self._servicers.append(servicer)
        self._health_names.update(health_names)
        for route, handler in servicer.__mapping__().items():
            _, service, method = route.split("/")
            self._health_names.add(service)
            if method in native_requests:
                handler = handler._replace(request_type=native_class(handler.request_type))
            # The generated `__rpc_NAME` receives the request, and passes it to the method NAME.
            own = getattr(servicer, handler.func.__name__.removeprefix("__rpc_"))
            self._routes[route] = self._guard(route, handler, rule_of(own))

    def also_listen_on(self, port: int) -> None:
        """Serve the same APIs on one more port."""
        self._ports.append(port)

    def set_healthy(self, healthy: bool) -> None:
        self._status.set(healthy and not self._draining)

    @property
    def has_calls(self) -> bool:
        """Whether any unary call is in flight."""
        return bool(self._unary_calls)

    def fail_calls(self, reason: str, *, due_within: float = math.inf) -> None:
        """End the unary calls in flight with UNAVAILABLE: all, or those with few seconds left.

        A handler sees a `CancelledError`. Notes that it adds to that go before the reason.
        """
        for call, deadline in self._unary_calls.items():
            if (deadline.time_remaining() if deadline else math.inf) <= due_within:
                self._fail(call, UnavailableError(reason))

    async def end_revoked_streams(self) -> None:
        """End the streams that would no longer be let in as they were."""
        refusals = {each: self._refusal(*each) for each in set(self._admitted.values())}
        if any(refusals.values()):
            for stream, grounds in self._admitted.items():
                if refusal := refusals[grounds]:
                    self._fail(stream, refusal)

    async def start(self) -> None:
        # grpclib takes a service's name from the first of its routes.
        health = Health(
            {_Routes({f"/{name}/": None}): [self._status] for name in self._health_names}
        )
        described: list[Any] = [*self._servicers, health]
        reflection = ServerReflection.extend(described, pool=default_google_proto_descriptor_pool)
        for servicer in (health, *reflection[len(described) :]):
            for route, handler in servicer.__mapping__().items():
                self._routes[route] = self._guard(route, handler, HARMLESS, traced=False)
        settings = self._settings
        config = wire.keepalive(settings.keepalive_seconds, settings.keepalive_timeout_seconds)
        context = settings.listening.context(tls.HTTP2)
        for port in self._ports:
            server = Server([_Routes(self._routes)], codec=RequestCodec(), config=config)
            listen(server, RecvMessage, self._on_request)
            try:
                await server.start(settings.listen_host, port, backlog=2048, ssl=context)
            except OSError as error:
                raise cannot_listen(settings.listen_host, port, error) from error
            self._servers.append(server)

    async def drain(self) -> None:
        """Refuse new calls, end the streams, and give unary calls their time to finish."""
        self._draining = True
        self._status.set(False)
        ending = Deadline.from_timeout(self._settings.drain_seconds)
        while (calls := self._unary_calls | self._streams) and ending.time_remaining():
            # Repeated, because a library may swallow a cancellation.
            for stream in self._streams:
                self._fail(stream, UnavailableError(_STOPPING))
            await asyncio.wait(calls, timeout=min(1, ending.time_remaining()))
        # Not followed by wait_closed(), which from Python 3.12 waits for idle clients to leave.
        for server in self._servers:
            server.close()

    def _fail(self, call: asyncio.Task[Any], error: TrimtabError) -> None:
        self._why_failed.setdefault(call, []).append(error)
        call.cancel()

    def _refusal(self, credentials: Credentials, route: str, who: Identity) -> TrimtabError | None:
        rule = self.rules[route]
        if who.role is None:
            # It may be watching a job in a namespace that has just become a team's.
            is_stale = rule is not HARMLESS and who != self._tokens.stranger(who.own)
            return UnavailableError("the teams have changed; call again") if is_stale else None
        try:
            self._tokens.check(credentials, rule)
        except (UnauthenticatedError, AccessDeniedError) as error:
            return error
        return None

    async def _on_request(self, event: RecvMessage) -> None:
        """Runs in the call's task, between the arrival of a request and its handler."""
        rule = self.rules[route := _route.get()]
        describe_request(route, event.message)
        if rule.names:
            rule.check_names(caller(), event.message)
        if change := current_change.get():
            change.subject = subject_of(event.message, rule)
            # In an outage, a compatible API must fail in its own protocol's words.
            if not rule.tokenless:
                await self._audit.begin(change)

    async def _recorded(self, method: str, handler: Handler, stream: Stream[Any, Any]) -> None:
        current_change.set(change := Change(caller(), method))
        try:
            await handler.func(stream)
        except TrimtabError as error:
            # A wait for the record would be cancelled, and lose a compatible API's own words.
            is_outage = isinstance(error, UnavailableError) and self.rules[_route.get()].tokenless
            if change.subject is not None and not is_outage:
                await self._audit.end(change, wire.to_status(error).status.name.lower())
            raise
        await self._audit.end(change, "done")

    def _guard(self, route: str, handler: Handler, rule: Rule, *, traced: bool = True) -> Handler:
        self.rules[route] = rule
        method = route.rpartition("/")[2]
        serve = (
            partial(self._recorded, method, handler) if is_recorded(rule, method) else handler.func
        )
        streaming = handler.cardinality.server_streaming
        calls = self._streams if streaming else self._unary_calls
        name = route.removeprefix("/")
        setting = "max_streams" if streaming else "max_calls"
        # A busy service is not an unhealthy one.
        room = math.inf if name == f"{_HEALTH_SERVICE}/Check" else getattr(self._settings, setting)
        may_be_empty = handler.cardinality.client_streaming
        is_mutual = self._settings.tls_client_ca_file is not None

        async def in_turn(stream: Stream[Any, Any], who: Identity) -> None:
            team = team_of(who)
            with self._rooms[setting].holding(team):
                # gRPC's own services are no sign that a team is at work.
                waits = traced and not self.takes_own_turn(route)
                async with self.fairness.turn(team if waits else None, is_stream=streaming):
                    await serve(stream)

        async def guarded(stream: Stream[Any, Any]) -> None:
            task = asyncio.current_task()
            assert task is not None
            metadata: Mapping[str, Any] = stream.metadata or {}
            if len(calls) >= room:
                if not streaming:
                    self.on_full()
                raise _shedding(name, setting, room)
            calls[task] = stream.deadline
            with call_span(name, stream) if traced else nullcontext():
                try:
                    with _timer.time(name) if traced and not streaming else nullcontext():
                        if self._draining and traced:
                            raise UnavailableError(_STOPPING)
                        if is_mutual:
                            require_certificate(stream.peer.cert())
                        shown = Credentials(
                            metadata.get("authorization"), metadata.get(acting.HEADER)
                        )
                        who = await self._tokens.admit(shown, rule, stream.peer.addr(), route)
                        set_caller(who)
                        _route.set(route)
                        if streaming:
                            self._admitted[task] = shown, route, who
                        with limited(stream, self._intake, may_be_empty=may_be_empty):
                            await (in_turn(stream, who) if room < math.inf else serve(stream))
                except asyncio.CancelledError as error:
                    # grpclib cancels a call whose client has left, and must hear back of that.
                    ours = self._why_failed.get(task)
                    if not ours or task.cancelling() > len(ours):
                        raise
                    reason = ": ".join([*getattr(error, "__notes__", ()), str(ours[-1])])
                    raise wire.to_status(type(ours[-1])(reason)) from None
                except (GRPCError, StreamTerminatedError):
                    raise
                except Exception as error:
                    raise _status_of(error, name) from error
                finally:
                    del calls[task]
                    self._admitted.pop(task, None)

        return handler._replace(func=guarded)


def _shedding(method: str, setting: str, room: float) -> GRPCError:
    _shed.add(1, {"method": method})
    return wire.to_status(OverloadedError(_busy(setting, room)))


def _busy(setting: str, which: object) -> str:
    cure = f"try again, add a replica, or raise its TRIMTAB_{setting.upper()}"
    return f"the service is busy with {which} calls; {cure}"


def _status_of(error: Exception, method: str) -> GRPCError:
    if isinstance(error, TrimtabError):
        # It may quote a command or a manifest.
        error.args = (mask_text(str(error)),)
        return wire.to_status(error)
    log.error("%s failed", method, exc_info=error)
    return GRPCError(Status.INTERNAL, "an internal error; the service's log has the details")
