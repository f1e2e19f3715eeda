"""Follows Trimtab's events with nothing but nats-py.

    python examples/consume_events.py [NATS_URL]

With no argument it uses the read-only login that `trimtab up` made. The consumer is durable: stop
it, start it again, and it goes on where it was.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import nats


def local_url() -> str:
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    home = Path(os.environ.get("TRIMTAB_HOME") or Path(data, "trimtab"))
    try:
        return (home / "secrets/nats-events-url").read_text().strip()
    except FileNotFoundError:
        sys.exit("Run `trimtab up` first, or give a NATS URL.")


async def consume(url: str) -> None:
    async with await nats.connect(url) as connection:
        events = await connection.jetstream().pull_subscribe("trimtab.>", "example", "TRIMTAB")
        while True:
            with suppress(TimeoutError):
                (message,) = await events.fetch(1)
                # Delivery is at least once: a real consumer skips ids that it has handled.
                with suppress(ValueError, KeyError):
                    event = json.loads(message.data)
                    print(event["time"], event["type"], event["subject"], flush=True)
                await message.ack()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(consume(sys.argv[1] if len(sys.argv) > 1 else local_url()))
