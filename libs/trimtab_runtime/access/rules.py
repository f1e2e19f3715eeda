"""What an RPC or a route asks of its caller."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError, UnauthenticatedError
from trimtab_core.names import full_name
from trimtab_runtime.access.identity import Identity

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


class Access(enum.Enum):
    """The roles that are served. An admin is always among them."""

    ADMIN = (Role.ADMIN,)
    MEMBER = (Role.MEMBER, Role.ADMIN)
    TRAINER = (Role.TRAINER, Role.MEMBER, Role.ADMIN)
    VIEWER = (Role.VIEWER, Role.MEMBER, Role.ADMIN)
    # What the page of one job reads.
    GUEST = (Role.VIEWER, Role.MEMBER, Role.ADMIN, Role.GUEST)
    # What Prometheus reads.
    READER = (Role.VIEWER, Role.MEMBER, Role.ADMIN, Role.READER)
    # What changes the Pushgateway, as CPE's parser does with the reader-token.
    PUSHER = (Role.MEMBER, Role.ADMIN, Role.READER)
    ANY = tuple(Role)


@dataclass(frozen=True)
class Rule:
    """A rule with neither `names` nor `scoped` serves only tokens that reach every namespace."""

    access: Access = Access.ADMIN
    # The request's fields that hold a job's or an experiment's name, each of which must be the
    # caller's. With `scoped`, they may be empty.
    names: tuple[str, ...] = ()
    # The handler itself keeps to the namespaces of `caller()`, or it touches no namespace's data.
    scoped: bool = False
    # For clients that can send no token. Such a call is served on loopback, from the pods that a
    # cluster admits or where a setting says so, and it reaches no team's namespace.
    tokenless: bool = False
    # A run that is under way needs this, so a secret that has been rotated away still passes.
    keeps_runs: bool = False
    # Whether calls go into the record of changes. By default, those of members and admins do,
    # unless the method's name says that it reads.
    recorded: bool | None = None

    def check(self, identity: Identity) -> None:
        """Raise unless the caller's role is served."""
        if identity.is_retired and not self.keeps_runs:
            raise UnauthenticatedError(
                f"the token {identity.name} has been rotated; use the new one"
            )
        # The home's trainer token is the one that the open APIs take beyond loopback.
        is_for_open = (
            self.tokenless and identity.role is Role.TRAINER and identity.name == "trainer-token"
        )
        if identity.role not in self.access.value and not is_for_open:
            roles = " or ".join(role for role in self.access.value if role.is_named)
            raise AccessDeniedError(
                f"{identity.name} has the role {identity.role}, which does not allow this call; "
                f"use a token with the role {roles}"
            )
        if not (self.names or self.scoped or identity.reaches_all):
            raise AccessDeniedError(
                f"this call is about every namespace, and {identity.name} reaches only some; use a "
                "token that was created without --namespace"
            )

    def check_names(self, identity: Identity, request: object) -> None:
        for field in () if identity.reaches_all else self.names:
            if (name := getattr(request, field)) or not self.scoped:
                identity.require(full_name(name or "", field), field)


def allow(
    access: Access,
    *names: str,
    scoped: bool = False,
    tokenless: bool = False,
    keeps_runs: bool = False,
    recorded: bool | None = None,
) -> Callable[[_Handler], _Handler]:
    """Declare the `Rule` of an RPC's handler, as in `@allow(Access.VIEWER, "job")`."""

    def declare(handler: _Handler) -> _Handler:
        vars(handler)["rule"] = Rule(access, names, scoped, tokenless, keeps_runs, recorded)
        return handler

    return declare


def rule_of(handler: object) -> Rule:
    return getattr(handler, "rule", ADMINS_ONLY)


ADMINS_ONLY = Rule()
# For what changes nothing and tells nothing of any job, as gRPC's health checks do.
HARMLESS = Rule(Access.ANY, scoped=True, tokenless=True)
