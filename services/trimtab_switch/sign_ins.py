"""Remembers for the console, which has no store, its used sign-in links and its ended sessions.

The API's word for either a link or a session is a pass.
"""

from datetime import UTC, datetime

from trimtab_core.access.sign_in import SESSION_SECONDS
from trimtab_core.names import check_identifier
from trimtab_protos.trimtab.switch import v1 as api
from trimtab_runtime.store import Index, Store


class PassesApi(api.PassesBase):
    def __init__(self, store: Store) -> None:
        # Kept for twice the longest life of a pass, so that a wrong clock cannot revive one.
        forget = Index([("spent_at", 1)], expire_seconds=2 * SESSION_SECONDS)
        self._spent = store.collection("spent_passes", indexes=[forget])

    async def spend_pass(self, message: api.Pass) -> api.PassState:
        entry = {"_id": check_identifier(message.id, "id"), "spent_at": datetime.now(UTC)}
        return api.PassState(spent=not await self._spent.insert(entry))

    async def get_pass(self, message: api.Pass) -> api.PassState:
        found = await self._spent.find_one({"_id": check_identifier(message.id, "id")})
        return api.PassState(spent=found is not None)
