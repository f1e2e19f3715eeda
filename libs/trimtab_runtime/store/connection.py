"""The connection to MongoDB and its health. This is the only module that imports Motor."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pymongo
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import errors as driver_errors

from trimtab_core.errors import InvalidInputError, UnavailableError, WrongStateError
from trimtab_runtime.store.bounds import Bulk
from trimtab_runtime.store.collection import Collection, Document, Index, Migration

log = logging.getLogger(__name__)

_PING_SECONDS = 3.0


class Store:
    """One service's collections, which share a prefix."""

    def __init__(self, url: str, database: str, *, prefix: str, service_name: str) -> None:
        try:
            self._client: AsyncIOMotorClient[Document] = AsyncIOMotorClient(
                url,
                appname=service_name,
                tz_aware=True,
                serverSelectionTimeoutMS=2000,
                connectTimeoutMS=2000,
                socketTimeoutMS=30_000,
                # With the time to connect, this is how soon a frozen primary is given up.
                heartbeatFrequencyMS=2000,
                # What a failover could roll back must not reach a reply, an event or a subscriber.
                readConcernLevel="majority",
            )
        except (driver_errors.ConfigurationError, ValueError) as error:
            raise InvalidInputError(f"TRIMTAB_MONGO_URL: {error}") from None
        except OSError as error:
            raise InvalidInputError(
                f"TRIMTAB_MONGO_URL: cannot use its tlsCAFile or tlsCertificateKeyFile: {error}"
            ) from None
        self._database = self._client[database]
        # Pings have their own thread. In the driver's queue, a busy server would seem to be down.
        self._pinger = ThreadPoolExecutor(1, "ping")
        self._prefix = prefix
        self.service_name = service_name
        self.collections: list[Collection] = []
        self.bulk: list[tuple[Collection, Bulk]] = []
        # What each of those held before it had a bound, by name.
        self.inherited_bytes: dict[str, int] = {}
        self.healthy = True
        self.events_saved = asyncio.Event()
        self._formats = self.collection("formats")

    def collection(
        self,
        name: str,
        *,
        indexes: Sequence[Index] = (),
        migrations: Sequence[Migration] = (),
        has_outbox: bool = False,
        journaled: bool = True,
        bulk: Bulk | None = None,
        shared: bool = False,
    ) -> Collection:
        """Declare a collection, before `prepare`. Its format is 1 plus its migrations' count.

        With `bulk`, it is bounded by a share of TRIMTAB_MAX_BULK_SIZE. A `shared` one is the same
        for all the services.
        """
        if has_outbox:
            indexes = [*indexes, Index([("outbox.id", 1)], where={"outbox.id": {"$gt": ""}})]
        collection = Collection(
            self,
            self._database[f"{'shared' if shared else self._prefix}_{name}"],
            indexes,
            migrations,
            has_outbox=has_outbox,
            journaled=journaled,
        )
        self.collections.append(collection)
        if bulk:
            self.bulk.append((collection, bulk))
        return collection

    async def prepare(self) -> None:
        """Bring stored documents up to the current formats, and build the indexes."""
        entries = {entry["_id"]: entry for entry in await self._formats.find({})}
        stored = {name: entry["current"] for name, entry in entries.items()}
        servers = self._client.delegate.topology_description.known_servers
        if not servers:
            raise UnavailableError("MongoDB has just gone; try again when it is back")
        # Asked for a majority, a standalone server starts the journal's flush and does not wait.
        is_alone = servers[0].server_type_name == "Standalone"
        for collection in self.collections:
            collection.wait_for_copies(1 if is_alone else "majority")
            if stored.get(collection.name, 0) > collection.format:
                raise WrongStateError(
                    f"{collection.name} is in format {stored[collection.name]}, and this version "
                    f"of Trimtab reads up to {collection.format}; upgrade Trimtab"
                )
        await asyncio.gather(*(self._prepare(c, stored.get(c.name)) for c in self.collections))
        for collection, _ in self.bulk:
            size = entries.get(collection.name, {}).get("inherited_bytes")
            if size is None:
                size = await collection.size()
                change = {"$min": {"inherited_bytes": size}}
                await self._formats.update({"_id": collection.name}, change)
            self.inherited_bytes[collection.name] = size

    async def check_health(self) -> None:
        """Ping the server. While it is down, calls fail at once rather than queue."""
        try:
            await asyncio.get_running_loop().run_in_executor(self._pinger, self._ping)
        except driver_errors.PyMongoError as error:
            if self.healthy:
                log.warning("MongoDB is down: %r", error)
            self.healthy = False
        else:
            if not self.healthy:
                log.info("MongoDB is back")
            self.healthy = True

    async def server_version(self) -> str:
        """Empty while the server is down."""
        with suppress(driver_errors.PyMongoError):
            if self.healthy:
                return str((await self._client.server_info())["version"])
        return ""

    def close(self) -> None:
        self._pinger.shutdown(wait=False)
        self._client.close()

    def _ping(self) -> None:
        with pymongo.timeout(_PING_SECONDS):
            self._database.delegate.command("ping")

    async def _prepare(self, collection: Collection, stored_format: int | None) -> None:
        if stored_format != collection.format:
            await collection.migrate()
            await self._formats.update(
                {"_id": collection.name}, {"$set": {"current": collection.format}}, upsert=True
            )
        await collection.build_indexes()
