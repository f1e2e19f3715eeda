"""The named tokens, in a collection that all four services share. Only digests are stored.

Each service keeps a copy in memory, so that a check reads no database and outlasts an outage.
"""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from trimtab_core.access import token_text
from trimtab_core.access.roles import Role
from trimtab_core.errors import (
    AlreadyExistsError,
    InvalidInputError,
    NotFoundError,
    WrongStateError,
)
from trimtab_core.names import check_namespace
from trimtab_protos.trimtab.access import v1 as api
from trimtab_runtime.access.identity import Identity
from trimtab_runtime.store import Document, Edit, Index, Store
from trimtab_runtime.store.group_commit import GroupCommit

_NAME = re.compile(r"\w[\w.@+-]{0,99}")
# The record of changes must tell a named token from the home's own, a trial's and the services'.
_RESERVED = ("admin-token", "trainer-token", "reader-token", "trial", "trimtab")
_MAX_NAMESPACES = 100
_MAX_SECONDS = 100 * 365 * 86400
_SECRETS_KEPT = 100
# A write may become visible after a later one, and the writers' clocks differ.
_OVERLAP = timedelta(minutes=10)
_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Secret:
    """What is known of one secret. Times are Unix times."""

    identity: Identity
    expires_at: float = math.inf
    retires_at: float = math.inf
    is_revoked: bool = False


class NamedTokens:
    def __init__(self, store: Store) -> None:
        self._tokens = store.collection("tokens", indexes=[Index([("changed_at", 1)])], shared=True)
        # By their digests.
        self.secrets: dict[str, Secret] = {}
        # The namespaces that belong to teams, which no call without a token may reach.
        self.teams: frozenset[str] = frozenset()
        self._known: dict[str, Document] = {}
        self._read_at: datetime | None = None
        self._refreshes: GroupCommit[None, None] = GroupCommit(self._read_changes)

    async def refresh(self) -> None:
        """Take in every change made before this call. Concurrent calls share one query."""
        await self._refreshes.submit(None)

    async def all(self) -> list[api.Token]:
        return [_token(stored) for stored in await self._tokens.find({}, sort=[("_id", 1)])]

    async def create(self, request: api.CreateTokenRequest, author: str) -> api.NewToken:
        name, role = _check_name(request.name), _check_role(request.role)
        namespaces = _check_namespaces(request.namespaces, role)
        lifetime = _check_seconds(request.lifetime_seconds, "lifetime_seconds")
        text, now = token_text.new_token(namespaces), datetime.now(UTC)

        async def decide(stored: Document | None) -> Edit:
            if stored is not None and stored["revoked_at"] is None:
                raise AlreadyExistsError(
                    f"name: the token {name} exists; rotate it, revoke it, or choose another name"
                )
            fields = {
                "role": role,
                "namespaces": namespaces,
                "teams": sorted({*namespaces, *(stored["teams"] if stored else ())}),
                "secrets": [{"digest": token_text.digest(text), "retires_at": None}],
                "lifetime_seconds": lifetime,
                "expires_at": _expiry(now, lifetime),
                "created_by": author,
                "created_at": now,
                "rotated_at": None,
                "revoked_at": None,
            }
            return Edit({**fields, "changed_at": now})

        return api.NewToken(text, self._saved(await self._tokens.edit(name, decide)))

    async def rotate(self, request: api.RotateTokenRequest) -> api.NewToken:
        grace = timedelta(seconds=_check_seconds(request.grace_seconds, "grace_seconds"))
        text, now = "", datetime.now(UTC)

        async def decide(stored: Document | None) -> Edit:
            nonlocal text
            stored = _existing(stored, request.name)
            if stored["revoked_at"] is not None:
                raise WrongStateError(f"name: {request.name} has been revoked; create it anew")
            # A rotation renews the token, and must not bring an expired secret back to life.
            expires_at = stored["expires_at"] or datetime.max.replace(tzinfo=UTC)
            old = [
                {**each, "retires_at": min(each["retires_at"] or expires_at, now + grace)}
                for each in (stored["secrets"][1 - _SECRETS_KEPT :] if now < expires_at else ())
            ]
            text = token_text.new_token(stored["namespaces"])
            fields = {
                "secrets": [*old, {"digest": token_text.digest(text), "retires_at": None}],
                "expires_at": _expiry(now, stored["lifetime_seconds"]),
            }
            return Edit({**fields, "rotated_at": now, "changed_at": now})

        token = self._saved(await self._tokens.edit(_check_name(request.name), decide))
        return api.NewToken(text, token)

    async def revoke(self, request: api.RevokeTokenRequest) -> api.Token:
        async def decide(stored: Document | None) -> Edit:
            stored, now = _existing(stored, request.name), datetime.now(UTC)
            teams = [] if request.release_namespaces else stored["teams"]
            return Edit(
                {"revoked_at": stored["revoked_at"] or now, "teams": teams, "changed_at": now}
            )

        return self._saved(await self._tokens.edit(_check_name(request.name), decide))

    async def _read_changes(self, askers: list[None]) -> list[None]:
        if len(askers) > 1:
            # Many unknown tokens at once must not keep MongoDB busy.
            await asyncio.sleep(_PAUSE_SECONDS)
        began = datetime.now(UTC)
        query = {"changed_at": {"$gte": self._read_at - _OVERLAP}} if self._read_at else {}
        revisions = await self._tokens.find(query, fields={"revision": 1})
        if changed := [each["_id"] for each in revisions if self._is_news(each)]:
            self._take_in(await self._tokens.find({"_id": {"$in": changed}}))
        self._read_at = began
        return askers

    def _saved(self, stored: Document | None) -> api.Token:
        assert stored is not None
        self._take_in([stored])
        return _token(stored)

    def _is_news(self, stored: Document) -> bool:
        known = self._known.get(stored["_id"])
        return known is None or known["revision"] < stored["revision"]

    def _take_in(self, documents: Sequence[Document]) -> None:
        for stored in filter(self._is_news, documents):
            for former in self._known.get(stored["_id"], {}).get("secrets", ()):
                del self.secrets[former["digest"]]
            self._known[stored["_id"]] = stored
            namespaces = frozenset(stored["namespaces"]) or None
            identity = Identity(stored["_id"], Role(stored["role"]), namespaces)
            for each in stored["secrets"]:
                self.secrets[each["digest"]] = Secret(
                    replace(identity, token_id=each["digest"]),
                    _unix_time(stored["expires_at"]),
                    _unix_time(each["retires_at"]),
                    is_revoked=stored["revoked_at"] is not None,
                )
        self.teams = frozenset(team for each in self._known.values() for team in each["teams"])


def _token(stored: Document) -> api.Token:
    shown = ("role", "namespaces", "created_by", "created_at", "rotated_at", "expires_at")
    token = api.Token(stored["_id"], **{field: stored[field] for field in shown})
    token.revoked_at = stored["revoked_at"]
    has_expired = token.expires_at is not None and token.expires_at <= datetime.now(UTC)
    token.state = "revoked" if token.revoked_at else "expired" if has_expired else "active"
    return token


def _existing(stored: Document | None, name: str) -> Document:
    if stored is None:
        raise NotFoundError(f"no such token: {name}; `trimtab tokens list` lists them")
    return stored


def _expiry(now: datetime, lifetime_seconds: float) -> datetime | None:
    return now + timedelta(seconds=lifetime_seconds) if lifetime_seconds else None


def _unix_time(time: datetime | None) -> float:
    return math.inf if time is None else time.timestamp()


def _check_name(name: str) -> str:
    if name in _RESERVED:
        raise InvalidInputError(f"name: {name} is one of Trimtab's own; choose another")
    if not _NAME.fullmatch(name):
        raise InvalidInputError(
            f"name: {name[:100]!r} must be up to 100 letters, digits and the signs _ . @ + -"
        )
    return name


def _check_role(role: str) -> Role:
    named = [each for each in Role if each.is_named]
    if role not in named:
        raise InvalidInputError(f"role: {role[:60]!r} is not one of {', '.join(named)}")
    return Role(role)


def _check_namespaces(namespaces: Sequence[str], role: Role) -> list[str]:
    if namespaces and role is Role.ADMIN:
        raise InvalidInputError("namespaces: an admin reaches all; give none, or choose `member`")
    if len(namespaces) > _MAX_NAMESPACES:
        raise InvalidInputError(f"namespaces: give at most {_MAX_NAMESPACES}")
    return sorted({check_namespace(each, "namespaces") for each in namespaces})


def _check_seconds(seconds: float, field: str) -> float:
    if not 0 <= seconds <= _MAX_SECONDS:
        raise InvalidInputError(f"{field}: must be from 0 to 100 years")
    return seconds
