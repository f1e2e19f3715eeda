"""Reads the stream for a client: its past from some time, and then what is new."""

import heapq
from collections import deque
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime, timedelta

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from trimtab_runtime.delivery.bus import STREAM, Bus, pull
from trimtab_runtime.events import namespace_in


async def follow(
    bus: Bus, subjects: str, since: timedelta, *, stop_at_end: bool, last: int = 0
) -> AsyncGenerator[bytes, None]:
    """Stored messages from `since` ago, then new ones, at the reader's own pace.

    With `last`, no more than that many of the stored ones.
    """
    await bus.ensure_stream()
    async with aclosing(_read(bus, _since(subjects, since), stop_at_end, last)) as messages:
        async for message in messages:
            yield message.data


async def follow_several(
    bus: Bus, filters: Collection[str], since: timedelta, *, stop_at_end: bool, last: int = 0
) -> AsyncGenerator[bytes, None]:
    """Like `follow`, in the stream's order, for filters that differ only in their namespace.

    NATS 2.9 gives a consumer one filter. So the stored messages are read with each filter and
    merged, and the new ones are picked from those of every namespace.
    """
    await bus.ensure_stream()
    with bus.jetstream_call() as jetstream:
        end = (await jetstream.stream_info(STREAM)).state.last_seq
    # One reader may rest for long while the others are read, so each is given more time.
    configs = [_since(each, since).evolve(inactive_threshold=600) for each in filters if since]
    readers = [_read(bus, config, True, last) for config in configs]
    latest: deque[bytes] = deque(maxlen=last)
    async with aclosing(_merged(readers, end)) as messages:
        async for message in messages:
            if last:
                latest.append(message.data)
            else:
                yield message.data
    for payload in latest:
        yield payload
    if stop_at_end:
        return
    root, topic, event, _, name = min(filters).split(".")
    namespaces = set(map(namespace_in, filters))
    config = _from_sequence(_since(f"{root}.{topic}.{event}.*.{name}", since), end + 1)
    async with aclosing(_read(bus, config, False, 0)) as messages:
        async for message in messages:
            if namespace_in(message.subject) in namespaces:
                yield message.data


async def _read(
    bus: Bus, config: api.ConsumerConfig, stop_at_end: bool, last: int
) -> AsyncGenerator[Msg, None]:
    with bus.jetstream_call() as jetstream:
        consumer = await jetstream.add_consumer(STREAM, config)
        if 0 < last < (consumer.num_pending or 0):
            consumer = await _skip_to_last(jetstream, consumer, config, last)
        try:
            if stop_at_end and not consumer.num_pending:
                return
            async with aclosing(pull(jetstream, consumer.name, stop_at_end)) as messages:
                async for message in messages:
                    yield message
        finally:
            # Left to expire, the consumers of a flood of short reads would pile up in NATS.
            await bus.abandon_consumer(consumer.name)


def _since(subjects: str, since: timedelta) -> api.ConsumerConfig:
    return api.ConsumerConfig(
        filter_subject=subjects,
        ack_policy=api.AckPolicy.NONE,
        inactive_threshold=60,
        deliver_policy=api.DeliverPolicy.BY_START_TIME if since else api.DeliverPolicy.NEW,
        opt_start_time=datetime.now(UTC) - since if since else None,
    )


def _from_sequence(config: api.ConsumerConfig, sequence: int) -> api.ConsumerConfig:
    policy = api.DeliverPolicy.BY_START_SEQUENCE
    return config.evolve(deliver_policy=policy, opt_start_seq=sequence, opt_start_time=None)


async def _merged(
    readers: Sequence[AsyncGenerator[Msg, None]], end: int
) -> AsyncGenerator[Msg, None]:
    """The readers' messages up to a sequence, in order."""
    heads: list[tuple[int, Msg, AsyncGenerator[Msg, None]]] = []

    async def advance(reader: AsyncGenerator[Msg, None]) -> None:
        message = await anext(reader, None)
        if message is not None and (sequence := message.metadata.sequence.stream) <= end:
            heapq.heappush(heads, (sequence, message, reader))

    async with AsyncExitStack() as cleanup:
        for reader in readers:
            await advance(await cleanup.enter_async_context(aclosing(reader)))
        while heads:
            _, message, reader = heapq.heappop(heads)
            yield message
            await advance(reader)


async def _skip_to_last(
    jetstream: JetStreamContext, consumer: api.ConsumerInfo, config: api.ConsumerConfig, count: int
) -> api.ConsumerInfo:
    """JetStream cannot start a filter from its end, so bisect for the sequence to start from."""

    async def restart(sequence: int) -> api.ConsumerInfo:
        await jetstream.delete_consumer(STREAM, consumer.name)
        return await jetstream.add_consumer(STREAM, _from_sequence(config, sequence))

    state = (await jetstream.stream_info(STREAM)).state
    low, high = state.first_seq, max(state.first_seq, state.last_seq - count + 1)
    # Without a filter, this first guess is right.
    consumer = await restart(high)
    if (consumer.num_pending or 0) >= count:
        return consumer
    while consumer.num_pending != count and high - low > 1:
        consumer = await restart(middle := (low + high) // 2)
        low, high = (middle, high) if (consumer.num_pending or 0) > count else (low, middle)
    return consumer
