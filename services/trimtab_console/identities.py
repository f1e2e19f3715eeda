"""Asks the services whose a token or a link is. The console itself knows only the admin token."""

import time
from collections import deque

from trimtab_console.visitors import Visitor
from trimtab_core.access.acting import Acting
from trimtab_core.access.roles import Role
from trimtab_core.access.token_text import digest
from trimtab_core.errors import NotFoundError, UnauthenticatedError, UnavailableError
from trimtab_core.rpc.discovery import SERVICES, SWITCH
from trimtab_present.pages.client import PageClient
from trimtab_protos.trimtab.access.v1 import TokensStub
from trimtab_protos.trimtab.switch.v1 import GetJobLinkRequest, JobLinksStub
from trimtab_runtime.access import Identity

# The services check each call for themselves, so an old answer can open no data.
_TRUSTED_SECONDS = 1.0


class Identities:
    """`client` calls with the console's own rights."""

    def __init__(self, client: PageClient, admin_token: str, patience_seconds: float) -> None:
        self._client = client
        self._admin_token = admin_token
        self._patience_seconds = patience_seconds
        # Known without a service, so that an admin can sign in to see that all of them are down.
        self.admin = Identity("admin-token", Role.ADMIN, token_id=digest(admin_token))
        # The one that last answered comes first.
        self._services = deque(SERVICES)
        self._known: dict[str, tuple[float, Identity]] = {}

    async def of_token(self, token: str) -> Identity:
        if not (token and token.isascii() and token.isprintable()):
            raise UnauthenticatedError("that is no token; copy the whole of it, and nothing else")
        return await self._find(digest(token), {"authorization": f"Bearer {token}"})

    async def of_token_id(self, token_id: str) -> Identity:
        ours = {"authorization": f"Bearer {self._admin_token}"}
        return await self._find(token_id, ours | Acting(token_id).headers())

    async def of_link(self, code: str) -> Visitor:
        link = self._client.links[SWITCH]
        try:
            with link.call(JobLinksStub, timeout=self._patience_seconds) as stub:
                found = await stub.get_job_link(GetJobLinkRequest(code))
            if found.token_id:
                await self.of_token_id(found.token_id)
        except (NotFoundError, UnauthenticatedError):
            raise NotFoundError(
                "this link has expired or has been withdrawn; ask whoever sent it for another"
            ) from None
        return Visitor.guest(found.job, found.token_id)

    async def _find(self, token_id: str, headers: dict[str, str]) -> Identity:
        if token_id == self.admin.token_id:
            return self.admin
        until, identity = self._known.get(token_id, (0.0, self.admin))
        if until > time.monotonic():
            return identity
        identity, now = await self._ask(headers), time.monotonic()
        self._known = {key: kept for key, kept in self._known.items() if kept[0] > now}
        self._known[token_id] = now + _TRUSTED_SECONDS, identity
        return identity

    async def _ask(self, headers: dict[str, str]) -> Identity:
        for service in list(self._services):
            try:
                link = self._client.links[service]
                with link.call(TokensStub, timeout=self._patience_seconds) as stub:
                    who = await stub.get_caller(metadata=headers)
            except UnavailableError:
                self._services.remove(service)
                self._services.append(service)
            else:
                namespaces = frozenset(who.namespaces) or None
                return Identity(who.name, Role(who.role), namespaces, token_id=who.token_id)
        raise UnavailableError(
            "no service is answering, so your token cannot be checked; try again"
        )
