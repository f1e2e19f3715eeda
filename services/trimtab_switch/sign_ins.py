"""Remembers for the console, which has no store, its used sign-in links and its ended sessions.

The API's word for either a link or a session is a pass.
"""

from datetime import UTC, datetime

from trimtab_core.access.sign_in import LINK, LINK_SECONDS, SESSION_SECONDS, issue
from trimtab_core.access.token_text import digest
from trimtab_core.errors import AccessDeniedError
from trimtab_core.names import check_identifier
from trimtab_protos.trimtab.switch import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.store import Index, Store


class PassesApi(api.PassesBase):
    def __init__(self, store: Store, admin_token: str) -> None:
        self._admin_token = admin_token
        # Kept for twice the longest life of a pass, so that a wrong clock cannot revive one.
        forget = Index([("spent_at", 1)], expire_seconds=2 * SESSION_SECONDS)
        self._spent = store.collection("spent_passes", indexes=[forget])

    @allow(Access.VIEWER, scoped=True)
    async def issue_sign_in(self, message: api.IssueSignInRequest) -> api.SignIn:
        # A code without a token's id would stand for the admin token.
        if not (token_id := caller().token_id):
            raise AccessDeniedError("only the holder of a token can get a link; send that token")
        named = "" if token_id == digest(self._admin_token) else token_id
        return api.SignIn(issue(self._admin_token, LINK, LINK_SECONDS, named))

    @allow(Access.ADMIN, recorded=False)
    async def spend_pass(self, message: api.Pass) -> api.PassState:
        entry = {"_id": check_identifier(message.id, "id"), "spent_at": datetime.now(UTC)}
        return api.PassState(spent=not await self._spent.insert(entry))

    async def get_pass(self, message: api.Pass) -> api.PassState:
        found = await self._spent.find_one({"_id": check_identifier(message.id, "id")})
        return api.PassState(spent=found is not None)
