"""NATS JetStream: the connection, the stream and the durable consumers."""

import asyncio
import logging
import secrets
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, BadRequestError, NotFoundError

from trimtab_core.errors import InvalidInputError, LimitExceededError, UnavailableError
from trimtab_core.tls import Tls, client_context
from trimtab_core.units import format_bytes
from trimtab_runtime.events import SUBJECT_ROOT, Event
from trimtab_runtime.tasks import is_being_cancelled

log = logging.getLogger(__name__)

STREAM = "TRIMTAB"
ACK_WAIT_SECONDS = 30.0
_FETCH_SECONDS = 2.0
_NOT_CONNECTED = "NATS is not connected"
# How many messages may wait for a listener. Further ones are dropped.
_MAX_NOTICES = 1000
# Room for the headers, which the client leaves out of its own check of the size.
_HEADER_ALLOWANCE_BYTES = 1024
# An older server that is sent repeated ids during a failover can skip or misplace messages.
_FIRST_VERSION_FOR_CLUSTERS = (2, 10)
_SHRINKING_STEPS = 20
_ID_HEADER = "Nats-Msg-Id"
# JetStream's codes for a name or subjects in use: another service has just made the stream.
_ALREADY_MADE = (10058, 10065)
# JetStream's codes for a message that cannot be found or deleted.
_ALREADY_REMOVED = (10043, 10057)
# JetStream's codes for a bound that is more than a server, a cluster or an account can set aside.
_NO_ROOM = (10002, 10005, 10023, 10047, 10122)
# The names of the services' durable consumers begin with this.
OUR_CONSUMERS = "trimtab-"


@dataclass(frozen=True)
class Receipt:
    """Where NATS says that it has stored a message, and over which connection it said so."""

    connection: str
    sequence: int


@dataclass(frozen=True)
class Delivery:
    subject: str
    payload: bytes
    headers: Mapping[str, str]
    # How often this message has been delivered, this time included.
    count: int
    _message: Msg

    @property
    def stored_at(self) -> datetime:
        return self._message.metadata.timestamp

    async def done(self) -> None:
        with _calling():
            await self._message.ack()

    async def retry(self, delay_seconds: float) -> None:
        with _calling():
            await self._message.nak(delay_seconds)


class Bus:
    def __init__(
        self,
        url: str,
        name: str,
        retention: timedelta,
        tls: Tls | None = None,
        *,
        replicas: int = 1,
        max_bytes: int = 0,
    ) -> None:
        self._servers = url.split(",")
        self._tls = client_context(tls, prefix="TRIMTAB_NATS") if tls else None
        self._name = name
        self._retention = retention
        self._replicas = replicas
        # With 0, the stream keeps whatever bound it has.
        self._max_bytes = max_bytes
        self._bounded_stream = ""
        # As of the latest `ensure_stream`.
        self.stream_bytes: int | None = None
        self._client = Client()
        self._jetstream = self._client.jetstream(timeout=2)
        self._last_error = ""
        self._id = secrets.token_hex(8)
        self.ever_connected = asyncio.Event()
        # Why the servers must not be used, once that is known.
        self.refusal: InvalidInputError | None = None
        self.on_refusal: Callable[[], None] = lambda: None

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def server_version(self) -> str:
        """Empty while it is not connected."""
        server = self._client.connected_server_version
        return f"{server.major}.{server.minor}.{server.patch}" if self.connected else ""

    @property
    def connection(self) -> str:
        """The present connection's id. While it stays the same, the server has not restarted."""
        return f"{self._id}-{self._client.stats['reconnects']}"

    async def connect(self) -> None:
        """Return once connected, however long that takes. The client then reconnects by itself."""
        await self._client.connect(
            self._servers,
            name=self._name,
            tls=self._tls,
            **_decoded_login(self._servers[0]),
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            # The client leaves a frozen server after three unanswered pings.
            ping_interval=2,
            # Outside readers may subscribe to _INBOX.>, and must not see our replies.
            inbox_prefix=b"_TRIMTAB",
            error_cb=self._log_error,
            reconnected_cb=self._log_reconnection,
        )
        self.ever_connected.set()

    async def close(self) -> None:
        if self.connected:
            with suppress(nats.errors.Error, OSError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._client.close()

    async def ensure_stream(self) -> str:
        """Create the stream if need be. Returns a mark that changes when it is created anew."""
        max_age = round(self._retention.total_seconds())
        with self.jetstream_call() as jetstream:
            if self._replicas > 1:
                self._refuse_old_cluster()
            try:
                found = await jetstream.stream_info(STREAM)
            except NotFoundError:
                config = api.StreamConfig(
                    name=STREAM,
                    description=f"Trimtab events ({secrets.token_hex(8)})",
                    subjects=[f"{SUBJECT_ROOT}.>"],
                    max_age=max_age,
                    num_replicas=self._replicas,
                )
                try:
                    found = await jetstream.add_stream(config)
                except BadRequestError as error:
                    if error.err_code not in _ALREADY_MADE:
                        raise
                    found = await jetstream.stream_info(STREAM)
            if found.cluster and found.cluster.name:
                self._refuse_old_cluster()
            config = found.config
            # These are only ever raised, or services with different settings would fight.
            raised = config.evolve(
                max_age=config.max_age and max(config.max_age, max_age),
                num_replicas=max(config.num_replicas or 1, self._replicas),
            )
            if raised != config:
                await jetstream.update_stream(raised)
            mark, self.stream_bytes = config.description or STREAM, found.state.bytes
            # Once for each process, so the last to start decides. A stream that is larger is
            # trimmed first, since NATS would drop its oldest messages, handled or not.
            if mark != self._bounded_stream and found.state.bytes < self._max_bytes:
                await self._bound(jetstream, raised)
                self._bounded_stream = mark
        return mark

    async def handled_up_to(self) -> tuple[int, str]:
        """The sequence up to which the services need no message, and who needs the next one."""
        with self.jetstream_call() as jetstream:
            limits = [((await jetstream.stream_info(STREAM)).state.last_seq, "")]
            for each in await _consumers(jetstream):
                if each.name.startswith(OUR_CONSUMERS):
                    # The floor stays behind while nothing matches the consumer's filter.
                    after = each.ack_floor.stream_seq if each.ack_floor else 0
                    subjects = each.config.filter_subject
                    with suppress(NotFoundError):
                        needed = await jetstream.get_msg(STREAM, after + 1, subjects, next=True)
                        limits.append(((needed.seq or 1) - 1, each.name))
        return min(limits)

    async def drop(self, subjects: str, up_to: int) -> None:
        """Remove the messages that match, up to and including a sequence."""
        with self.jetstream_call() as jetstream:
            await jetstream.purge_stream(STREAM, seq=up_to + 1, subject=subjects)

    async def shrink_to(self, size: float) -> None:
        """Remove the oldest messages, but stop at the first that a service still needs."""
        handled, waiting = await self.handled_up_to()
        with self.jetstream_call() as jetstream:
            while (state := (await jetstream.stream_info(STREAM)).state).bytes > size:
                if handled < state.first_seq:
                    raise UnavailableError(
                        f"the stream is nearly full of events that {waiting or 'the services'} "
                        "must still handle; start that service, or raise TRIMTAB_MAX_EVENTS_SIZE"
                    )
                oldest = state.first_seq + state.messages // _SHRINKING_STEPS
                await jetstream.purge_stream(STREAM, seq=min(handled, oldest) + 1)

    async def publish(self, subject: str, payload: bytes, headers: dict[str, str]) -> Receipt:
        if len(payload) + _HEADER_ALLOWANCE_BYTES > self._client.max_payload:
            raise LimitExceededError(f"{len(payload)} bytes is more than NATS takes in a message")
        with self.jetstream_call() as jetstream:
            stored = await jetstream.publish(subject, payload, headers=headers)
        return Receipt(self.connection, stored.seq)

    async def id_at(self, sequence: int) -> str | None:
        """The id of the message that the stream has at this place, if it has one."""
        with self.jetstream_call() as jetstream, suppress(NotFoundError):
            return ((await jetstream.get_msg(STREAM, sequence)).headers or {}).get(_ID_HEADER)
        return None

    async def pass_consumers(self, filler: Event) -> None:
        """Move the stream's end up to the furthest consumer, if the stream has lost its tail.

        The stream gives the lost messages' sequence numbers out again, and a consumer passes
        over every number that it has had. Only a message can use a number up, so `filler` is
        published and deleted for each.
        """
        with self.jetstream_call() as jetstream:
            consumers = await _consumers(jetstream)
            furthest = max((c.delivered.stream_seq for c in consumers if c.delivered), default=0)
            end = (await jetstream.stream_info(STREAM)).state.last_seq
            while end < furthest:
                end = (await jetstream.publish(filler.nats_subject, filler.to_json(self._name))).seq
                await jetstream.delete_msg(STREAM, end)

    async def erase(self, subjects: str, is_unwanted: Callable[[bytes], bool]) -> None:
        """Remove stored messages. The server overwrites them on its disk."""
        sequence = 0
        with self.jetstream_call() as jetstream, suppress(NotFoundError):
            while True:
                message = await jetstream.get_msg(STREAM, sequence + 1, subjects, next=True)
                assert message.seq is not None
                sequence = message.seq
                if is_unwanted(message.data or b""):
                    try:
                        await jetstream.delete_msg(STREAM, sequence)
                    except APIError as error:
                        # Another service may have just removed it.
                        if error.err_code not in _ALREADY_REMOVED:
                            raise

    async def deliveries(self, durable: str, subjects: str) -> AsyncIterator[Delivery]:
        """Messages for a durable consumer, which replicas share. Raises when the bus goes."""
        await self.ensure_stream()
        config = api.ConsumerConfig(
            durable_name=durable, filter_subject=subjects, ack_wait=ACK_WAIT_SECONDS
        )
        with self.jetstream_call() as jetstream:
            await jetstream.add_consumer(STREAM, config)
            async with aclosing(pull(jetstream, durable)) as messages:
                async for message in messages:
                    count = message.metadata.num_delivered
                    yield Delivery(
                        message.subject, message.data, message.headers or {}, count, message
                    )

    async def listen(self, subjects: str, notice: Callable[[bytes], Awaitable[None]]) -> None:
        """Have every replica told of new messages, at best effort: one may be missed."""

        async def deliver(message: Msg) -> None:
            await notice(message.data)

        await self.ever_connected.wait()
        with self.jetstream_call():
            await self._client.subscribe(subjects, cb=deliver, pending_msgs_limit=_MAX_NOTICES)

    async def abandon_consumer(self, name: str) -> None:
        """Delete it without awaiting an answer, since its reader may be leaving a silent NATS."""
        with suppress(nats.errors.Error):
            await self._client.publish(
                f"$JS.API.CONSUMER.DELETE.{STREAM}.{name}", reply=self._client.new_inbox()
            )

    @contextmanager
    def jetstream_call(self) -> Iterator[JetStreamContext]:
        """Within it, whatever fails in NATS is raised as an `UnavailableError`."""
        if not self.connected:
            raise UnavailableError(_NOT_CONNECTED)
        if self.refusal:
            raise UnavailableError(str(self.refusal))
        with _calling():
            yield self._jetstream

    async def _bound(self, jetstream: JetStreamContext, config: api.StreamConfig) -> None:
        """A full stream refuses new messages, which then wait in MongoDB, and drops no old one."""
        bounded = config.evolve(max_bytes=self._max_bytes, discard=api.DiscardPolicy.NEW)
        try:
            if bounded != config:
                await jetstream.update_stream(bounded)
        except APIError as error:
            if error.err_code not in _NO_ROOM:
                raise
            log.warning(
                "NATS has no room for a stream of TRIMTAB_MAX_EVENTS_SIZE, %s, and so could fill "
                "up before events are trimmed; lower that, or give NATS more storage",
                format_bytes(self._max_bytes),
            )

    def _refuse_old_cluster(self) -> None:
        server = self._client.connected_server_version
        if (server.major, server.minor) < _FIRST_VERSION_FOR_CLUSTERS:
            self.refusal = InvalidInputError(
                f"TRIMTAB_NATS_URL: a cluster of NATS {server.major}.{server.minor} can lose an "
                "event in a failover; upgrade its servers to 2.10 or later, or use a lone server "
                "with TRIMTAB_EVENT_REPLICAS=1"
            )
            self.on_refusal()
            raise UnavailableError(str(self.refusal))

    async def _log_error(self, error: Exception) -> None:
        if repr(error) != self._last_error:
            self._last_error = repr(error)
            log.warning("NATS: %r", error)

    async def _log_reconnection(self) -> None:
        self._last_error = ""
        log.info("NATS is back")


def _decoded_login(url: str) -> dict[str, Any]:
    """The login in a URL, which the client would send without undoing its percent-encoding."""
    parts = urlsplit(url)
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if "%" not in parts.netloc:
        return {}
    return {"user": user, "password": password} if password else {"token": user}


async def _consumers(jetstream: JetStreamContext) -> list[api.ConsumerInfo]:
    consumers: list[api.ConsumerInfo] = []
    while page := await jetstream.consumers_info(STREAM, len(consumers)):
        consumers += page
    return consumers


async def pull(
    jetstream: JetStreamContext, consumer: str, stop_at_end: bool = False
) -> AsyncGenerator[Msg, None]:
    subscription = await jetstream.pull_subscribe_bind(consumer, STREAM)
    try:
        while True:
            try:
                # One at a time: the client holds back a larger fetch until it is full.
                (message,) = await subscription.fetch(1, timeout=_FETCH_SECONDS)
            except TimeoutError:
                # A fetch also times out if the consumer was lost, and then this raises.
                pending = (await jetstream.consumer_info(STREAM, consumer)).num_pending
            else:
                pending = message.metadata.num_pending
                yield message
            if stop_at_end and not pending:
                return
    finally:
        with suppress(nats.errors.Error):
            await subscription.unsubscribe()


@contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (nats.errors.Error, TimeoutError, OSError) as error:
        raise UnavailableError(f"NATS cannot do this now: {error}") from error
    except asyncio.CancelledError as error:
        if is_being_cancelled():
            raise
        # The client cancels the next fetch if it loses its connection just as one returns.
        raise UnavailableError(_NOT_CONNECTED) from error
