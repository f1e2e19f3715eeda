"""Named tokens, and the record of what was changed with them."""

from collections.abc import Sequence

from trimtab._client.base import AsyncBase, read_pages
from trimtab_core.errors import InvalidInputError
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_protos.trimtab.access import v1 as api

_DAY = 86400.0


class AsyncTokens(AsyncBase):
    async def create_token(
        self,
        name: str,
        role: str,
        namespaces: Sequence[str] = (),
        *,
        lifetime_seconds: float | None = 90 * _DAY,
    ) -> api.NewToken:
        """With no `namespaces` it reaches all, and with a lifetime of None it never expires."""
        if isinstance(namespaces, str):
            raise InvalidInputError(f"namespaces: give a list, such as [{namespaces!r}]")
        if lifetime_seconds == 0:
            raise InvalidInputError("lifetime_seconds: must be more than 0, or None for no expiry")
        request = api.CreateTokenRequest(name, role, list(namespaces), lifetime_seconds or 0)
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return await tokens.create_token(request)

    async def rotate_token(self, name: str, *, grace_seconds: float = _DAY) -> api.NewToken:
        """After `grace_seconds`, the old secret serves only the runs that are under way."""
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return await tokens.rotate_token(api.RotateTokenRequest(name, grace_seconds))

    async def revoke_token(self, name: str, *, release_namespaces: bool = False) -> api.Token:
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return await tokens.revoke_token(api.RevokeTokenRequest(name, release_namespaces))

    async def tokens(self) -> list[api.Token]:
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return (await tokens.list_tokens()).tokens

    async def changes(self, *, token: str = "", limit: int | None = 100) -> list[api.Change]:
        """The record of changes, newest first: all, or those made with the `token` of that name."""
        request = api.ListChangesRequest(token, min(limit or 0, 500))
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return await read_pages(tokens.list_changes, request, lambda page: page.changes, limit)

    async def whoami(self) -> api.Caller:
        """The name, role and namespaces of this client's token."""
        with self._links[COLLECTOR].call(api.TokensStub) as tokens:
            return await tokens.get_caller()
