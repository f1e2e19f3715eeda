"""The API with which an admin sets destinations."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

from trimtab_collector.notifications import transport
from trimtab_collector.notifications.decisions.incident import Incident, Kind
from trimtab_collector.notifications.decisions.message import message_of
from trimtab_collector.notifications.queue import EVERY_NAMESPACE, Queue
from trimtab_collector.notifications.sender import Sender
from trimtab_core.access.sign_in import console_url
from trimtab_core.errors import (
    AlreadyExistsError,
    InvalidInputError,
    LimitExceededError,
    NotFoundError,
)
from trimtab_core.names import full_name
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.store import Document, Edit

_MAX_DESTINATIONS = 1000
_ALL = {"_id": {"$gt": ""}}


@dataclass
class NotificationsApi(api.NotificationsBase):
    queue: Queue
    sender: Sender

    async def add_destination(self, message: api.AddDestinationRequest) -> api.Destination:
        name, url = full_name(message.name, "name"), message.url.strip()
        if unknown := set(message.kinds).difference(Kind):
            raise InvalidInputError(f"kinds: {min(unknown)[:80]!r} is not one of {', '.join(Kind)}")
        chosen: Document = {
            "service": await transport.service_of(url),
            "kinds": [kind for kind in Kind if kind in message.kinds or not message.kinds],
            "hears": EVERY_NAMESPACE if message.all_namespaces else name.partition("/")[0],
        }
        cipher, destinations = self.sender.cipher, self.queue.destinations

        async def decide(stored: Document | None) -> Edit | None:
            if stored and chosen.items() <= stored.items() and cipher.decrypt(stored["url"]) == url:
                return None
            if stored and not message.replace:
                raise AlreadyExistsError(f"name: {name} is a destination; --replace changes it")
            if not stored and await destinations.count(_ALL) >= _MAX_DESTINATIONS:
                raise LimitExceededError(
                    f"there may be at most {_MAX_DESTINATIONS:,} destinations; remove one"
                )
            fields = {**chosen, "url": cipher.encrypt(url), "last_error": "", "failed_at": None}
            # One that is narrowed to a team must not get what waited for it from other teams.
            if not stored or stored["hears"] != chosen["hears"]:
                fields |= {"uid": uuid.uuid4().hex, "created_at": datetime.now(UTC)}
            return Edit(fields)

        stored = await destinations.edit(name, decide)
        assert stored is not None
        return await self._described(stored)

    async def list_destinations(
        self, message: api.ListDestinationsRequest
    ) -> api.ListDestinationsReply:
        found = await self.queue.destinations.find(_ALL, sort=[("_id", 1)])
        return api.ListDestinationsReply([await self._described(each) for each in found])

    async def test_destination(self, message: api.DestinationRequest) -> api.TestDestinationReply:
        stored = await self._get(message.name)
        test = Incident(
            key=uuid.uuid4().hex,
            kinds=("test",),
            time=datetime.now(UTC),
            title=f"Trimtab can reach {stored['_id']}.",
            summary=f"This is a test. It will be told of: {', '.join(stored['kinds'])}.",
            namespace=stored["hears"],
        )
        error = await self.sender.send(stored, message_of(test, console_url()))
        await self.queue.note_outcome(stored["uid"], error)
        return api.TestDestinationReply(error)

    async def remove_destination(self, message: api.DestinationRequest) -> api.Destination:
        """The sender drops the messages of a destination that has gone."""
        stored = await self._get(message.name)
        described = await self._described(stored)
        await self.queue.destinations.delete({"_id": stored["_id"]})
        return described

    async def _get(self, name: str) -> Document:
        name = full_name(name, "name")
        if stored := await self.queue.destinations.find_one({"_id": name}):
            return stored
        raise NotFoundError(f"no such destination: {name}; `trimtab notify list` lists them")

    async def _described(self, stored: Document) -> api.Destination:
        return api.Destination(
            name=stored["_id"],
            service=stored["service"],
            kinds=stored["kinds"],
            all_namespaces=stored["hears"] == EVERY_NAMESPACE,
            created_at=stored["created_at"],
            waiting=await self.queue.count_for(stored["uid"]),
            delivered_at=stored.get("delivered_at"),
            last_error=stored["last_error"],
            failed_at=stored["failed_at"],
        )
