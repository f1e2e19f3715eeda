"""Durable consumers. Delivery is at least once and in no promised order."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from opentelemetry.trace import SpanKind

from trimtab_core.errors import InvalidInputError, TrimtabError, UnavailableError
from trimtab_runtime import telemetry
from trimtab_runtime.delivery.bus import ACK_WAIT_SECONDS, Bus, Delivery
from trimtab_runtime.delivery.dead_letters import DeadLetters
from trimtab_runtime.events import ROUTINE_TYPES, Event, type_in

log = logging.getLogger(__name__)
_timer = telemetry.Timer("events", "Handling events")

# The error's type decides what happens: `InvalidInputError` sets the event aside at once,
# `UnavailableError` retries for as long as it takes, and any other retries a few times.
EventHandler = Callable[[Event], Awaitable[None]]

_MAX_TRIES = 5
_MAX_DELAY_SECONDS = 5.0
_CONCURRENT_EVENTS = 16


@dataclass(frozen=True)
class Consumer:
    """Handles the events that match a NATS filter. A type with no handler is passed over."""

    bus: Bus
    dead_letters: DeadLetters
    durable: str
    subjects: str
    handlers: Mapping[str, EventHandler]

    async def run(self) -> None:
        await self.bus.ever_connected.wait()
        slots = asyncio.Semaphore(_CONCURRENT_EVENTS)
        try:
            async with asyncio.TaskGroup() as handling:
                async for delivery in self.bus.deliveries(self.durable, self.subjects):
                    await slots.acquire()
                    task = handling.create_task(self._settle(delivery))
                    task.add_done_callback(lambda _: slots.release())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _settle(self, delivery: Delivery) -> None:
        try:
            await self._handle_or_set_aside(delivery)
        except Exception as error:
            log.warning(
                "will try an event on %s again: %s",
                delivery.subject,
                error,
                exc_info=not isinstance(error, UnavailableError),
            )
            await delivery.retry(min(0.2 * delivery.count, _MAX_DELAY_SECONDS))
        else:
            await delivery.done()

    async def _handle_or_set_aside(self, delivery: Delivery) -> None:
        try:
            await self._handle(delivery)
        except UnavailableError:
            raise
        except Exception as error:
            if not isinstance(error, InvalidInputError) and delivery.count < _MAX_TRIES:
                raise
            reason = f"{type(error).__name__}: {error}"
            await self.dead_letters.add(delivery.subject, delivery.payload, reason)

    async def _handle(self, delivery: Delivery) -> None:
        # NATS checks who may publish on a subject, and nobody checks the document's own `type`.
        event_type = type_in(delivery.subject)
        handler = self.handlers.get(event_type)
        if handler is None:
            return
        attributes = {
            "messaging.system": "nats",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": delivery.subject,
            "messaging.consumer.group.name": self.durable,
            "cloudevents.event_type": event_type,
        }
        with (
            telemetry.span(
                f"process {event_type}",
                kind=SpanKind.CONSUMER,
                parent=delivery.headers,
                attributes=attributes,
                routine_seconds=telemetry.SLOW_SECONDS if event_type in ROUTINE_TYPES else None,
            ),
            _timer.time(event_type),
        ):
            log.debug("handling %s", event_type)
            try:
                await _handle_in_time(handler, delivery)
            except Exception as error:
                # Only our own errors are worded so as to quote no secret.
                message = str(error) if isinstance(error, TrimtabError) else None
                telemetry.note_failure(type(error).__name__, message)
                raise


async def _handle_in_time(handler: EventHandler, delivery: Delivery) -> None:
    event = Event.from_json(delivery.payload, delivery.stored_at)
    telemetry.describe_span(**event.facts(), event_id=event.id)
    try:
        async with asyncio.timeout(ACK_WAIT_SECONDS):
            await handler(event)
    except TimeoutError as error:
        raise UnavailableError("handling it took too long") from error
