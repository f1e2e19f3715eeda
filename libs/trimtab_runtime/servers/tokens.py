"""Who may call what."""

import enum
import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path

from trimtab_core import tls
from trimtab_core.errors import AccessDeniedError, InvalidInputError, UnauthenticatedError
from trimtab_core.files import read_secret

_MIN_TOKEN_LENGTH = 16
# Of the open routes, the reader's token is enough only for these, which change nothing.
_HARMLESS = ("/grpc.", "/raw-parse")


class Access(enum.Enum):
    """What a method or route asks of its caller. The admin token passes everywhere."""

    ADMIN = "admin"
    TRAINER = "trainer"
    READER = "reader"
    # For clients that can send no token: open on loopback, to the pods that a cluster admits, or
    # where a setting says so.
    OPEN = "open"


TOKEN_ROLES = (Access.ADMIN, Access.TRAINER, Access.READER)


class Tokens:
    def __init__(self, folder: Path, *, allow_open: bool) -> None:
        self._allow_open = allow_open
        # In a cluster, judges a call to an open API by its caller's address and its route.
        self.admission: Callable[[str, str], Awaitable[None]] | None = None
        self._tokens = {role: _read(folder / f"{role.value}-token") for role in TOKEN_ROLES}
        if len(set(self._tokens.values())) < len(TOKEN_ROLES):
            raise InvalidInputError(f"TRIMTAB_SECRETS_DIR: the tokens in {folder} must differ")

    def of(self, role: Access) -> str:
        return self._tokens[role]

    async def admit(
        self, authorization: str | None, access: Access, peer: tuple[str, int] | None, route: str
    ) -> None:
        """Like `check`, for a caller whose socket address may stand in for a token."""
        try:
            self.check(authorization, access)
            if access is Access.OPEN and not self._allow_open and not route.startswith(_HARMLESS):
                self.check(authorization, Access.TRAINER)
        except (UnauthenticatedError, AccessDeniedError):
            if access is not Access.OPEN or self.admission is None or not peer:
                raise
            await self.admission(peer[0], route)

    def check(self, authorization: str | None, access: Access) -> None:
        """Raise unless the value of the `authorization` header is enough for `access`."""
        if access is Access.OPEN and self._allow_open:
            return
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            cure = "send the header `authorization: Bearer TOKEN`, or set TRIMTAB_TOKEN"
            if access is Access.OPEN:
                cure = "send one, or start the service with mutual TLS or --open-compatible-apis"
            raise UnauthenticatedError(f"this call needs a token; {cure}")
        given = token.strip().encode(errors="replace")
        for role, known in self._tokens.items():
            if hmac.compare_digest(given, known.encode()):
                if role in (Access.ADMIN, access) or access is Access.OPEN:
                    return
                raise AccessDeniedError(
                    f"the {role.value} token does not allow this call; use the {access.value} token"
                )
        raise UnauthenticatedError("unknown token; check TRIMTAB_TOKEN and TRIMTAB_HOME")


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
