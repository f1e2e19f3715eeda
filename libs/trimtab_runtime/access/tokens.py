"""Works out who is calling from a call's headers, and whether a rule lets them in."""

import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trimtab_core import tls
from trimtab_core.access import token_text
from trimtab_core.access.acting import Acting
from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError, InvalidInputError, UnauthenticatedError
from trimtab_core.files import read_secret
from trimtab_runtime.access.identity import Identity
from trimtab_runtime.access.named_tokens import NamedTokens, Secret
from trimtab_runtime.access.rules import Rule

_MIN_TOKEN_LENGTH = 16
_HOME_ROLES = (Role.ADMIN, Role.TRAINER, Role.READER)


class Credentials(NamedTuple):
    """The values of a call's `authorization` and `trimtab-as` headers."""

    authorization: str | None
    acting: str | None = None


class _NotSeenYetError(UnauthenticatedError):
    """Another service may just have made the token, or another system may know it."""


class Tokens:
    """Knows the home's three tokens, those that it signs for trials, and the `named` ones."""

    def __init__(self, folder: Path, *, allow_open: bool, named: NamedTokens | None = None) -> None:
        self._allow_open = allow_open
        self._named = named
        # In a cluster, judges a call to an open API by its caller's address and its route, and
        # returns the namespaces of the calling pod.
        self.admission: Callable[[str, str], Awaitable[frozenset[str]]] | None = None
        # Asks another system about a token that is none of ours. The answer holds until it expires.
        self.review: Callable[[str], Awaitable[Secret | None]] | None = None
        self._reviewed: dict[str, Secret] = {}
        self._texts = {role: _read(folder / f"{role}-token") for role in _HOME_ROLES}
        self._of_home: dict[str, Identity] = {}
        for role, text in self._texts.items():
            digest = token_text.digest(text)
            self._of_home[digest] = Identity(f"{role}-token", role, token_id=digest)
        if len(self._of_home) < len(_HOME_ROLES):
            raise InvalidInputError(f"TRIMTAB_SECRETS_DIR: the tokens in {folder} must differ")

    def of(self, role: Role) -> str:
        """One of the home's three tokens."""
        return self._texts[role]

    def for_trials(self, namespace: str) -> str:
        """A trainer's token for one namespace. It is signed, so nothing need be stored."""
        return token_text.trial_token(self.of(Role.ADMIN), namespace)

    async def admit(
        self, credentials: Credentials, rule: Rule, peer: tuple[str, int] | None, route: str
    ) -> Identity:
        """Like `check`, but finds a brand-new token, and lets open calls in without any."""
        try:
            try:
                return self.check(credentials, rule)
            except _NotSeenYetError:
                await self._look_for(credentials)
                return self.check(credentials, rule)
        except (UnauthenticatedError, AccessDeniedError):
            if not rule.tokenless or credentials.acting:
                raise
            if self._allow_open:
                return self.stranger()
            if self.admission is None or not peer:
                raise
            return self.stranger(await self.admission(peer[0], route))

    def check(self, credentials: Credentials, rule: Rule) -> Identity:
        """Who the caller is. Raises unless it shows a token that is enough for the rule."""
        scheme, _, token = (credentials.authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            cure = "send the header `authorization: Bearer TOKEN`, or set TRIMTAB_TOKEN"
            if rule.tokenless:
                cure = "send one, or start the service with mutual TLS or --open-compatible-apis"
            raise UnauthenticatedError(f"this call needs a token; {cure}")
        identity = self._holder_of(token.strip())
        if credentials.acting is not None:
            identity = self._narrowed(identity, Acting.from_header(credentials.acting))
        rule.check(identity)
        return identity

    def is_refused(self, token_id: str) -> bool:
        """Whether a secret that was once let in has since expired, been revoked or replaced."""
        try:
            return self._find(token_id) is None
        except UnauthenticatedError:
            return True

    def stranger(self, own: frozenset[str] = frozenset()) -> Identity:
        """A caller without a token, which may be a pod in one of the `own` namespaces."""
        teams = self._named.teams if self._named else frozenset()
        return Identity("(no token)", None, barred=teams - own, own=own)

    async def _look_for(self, credentials: Credentials) -> None:
        token = (credentials.authorization or "").partition(" ")[2].strip()
        if self._named and (credentials.acting or token_text.is_named(token)):
            await self._named.refresh()
        elif self.review and (secret := await self.review(token)):
            now = time.time()
            self._reviewed = {k: v for k, v in self._reviewed.items() if v.expires_at > now}
            self._reviewed[token_text.digest(token)] = secret

    def _holder_of(self, token: str) -> Identity:
        digest = token_text.digest(token)
        if identity := self._find(digest):
            return identity
        if (reviewed := self._reviewed.get(digest)) and time.time() < reviewed.expires_at:
            return reviewed.identity
        namespace = token_text.namespace_in(token)
        if namespace and hmac.compare_digest(token, self.for_trials(namespace)):
            return Identity("trial", Role.TRAINER, frozenset([namespace]))
        raise _NotSeenYetError("unknown token; check TRIMTAB_TOKEN and TRIMTAB_HOME")

    def _find(self, digest: str) -> Identity | None:
        secret = self._named.secrets.get(digest) if self._named else None
        return _holder_now(secret) if secret else self._of_home.get(digest)

    def _narrowed(self, actor: Identity, acting: Acting) -> Identity:
        if actor.role is not Role.ADMIN or actor.is_retired:
            raise AccessDeniedError("trimtab-as: only an admin may act as another; leave it out")
        if not acting.token_id:
            identity = Identity(acting.name, acting.role, acting.namespaces)
        elif found := self._find(acting.token_id):
            identity = found
        else:
            raise _NotSeenYetError("the token that was signed in with is gone; sign in again")
        if not acting.job:
            return identity
        if identity.role not in (Role.VIEWER, Role.MEMBER, Role.ADMIN):
            raise AccessDeniedError(f"trimtab-as: {identity.name} may not read jobs")
        namespace = identity.require(acting.job, "job").partition("/")[0]
        return replace(identity, role=Role.GUEST, namespaces=frozenset([namespace]), job=acting.job)


def _holder_now(secret: Secret) -> Identity:
    identity, now = secret.identity, time.time()
    if secret.is_revoked or now >= secret.expires_at:
        what = "been revoked" if secret.is_revoked else "expired"
        raise UnauthenticatedError(
            f"the token {identity.name} has {what}; ask an admin for another"
        )
    return replace(identity, is_retired=True) if now >= secret.retires_at else identity


def require_certificate(certificate: object) -> None:
    """Refuse a caller that showed no certificate. The handshake has verified any that it did."""
    if not certificate:
        raise UnauthenticatedError(
            f"this call needs a client certificate; set {tls.CERT_FILE} and {tls.KEY_FILE}"
        )


def _read(file: Path) -> str:
    try:
        token = read_secret(file, file.name)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"TRIMTAB_SECRETS_DIR: {error}; `trimtab up` makes the tokens"
        ) from None
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InvalidInputError(
            f"TRIMTAB_SECRETS_DIR: {file} must hold one line of {_MIN_TOKEN_LENGTH} or more "
            "ASCII characters"
        )
    return token
