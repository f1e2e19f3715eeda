"""Who is looking at the console. The services hold each of its calls to that person's rights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from trimtab_core.access.acting import Acting
from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError
from trimtab_core.names import default_namespace
from trimtab_runtime.access import Access, Identity

_acting: ContextVar[Acting] = ContextVar("acting")


@dataclass(frozen=True)
class Visitor:
    # The rights with which the visitor reads.
    reads: Identity
    # Those with which the visitor changes things, if any. A proxy's user may be a member of one
    # namespace and only a viewer of another.
    changes: Identity | None = None
    by_proxy: bool = False

    @classmethod
    def of(cls, identity: Identity) -> "Visitor":
        if identity.role not in Access.VIEWER.value:
            raise AccessDeniedError(
                f"{identity.name} has the role {identity.role}, which cannot use the console; use "
                "a token with the role viewer, member or admin"
            )
        return cls(identity, identity if identity.role in Access.MEMBER.value else None)

    @classmethod
    def guest(cls, job: str, token_id: str) -> "Visitor":
        """Whoever holds a link to a job, which was made with that token or by a proxy's user."""
        namespaces = frozenset([job.partition("/")[0]])
        return cls(Identity("guest", Role.GUEST, namespaces, job=job, token_id=token_id))

    @property
    def is_admin(self) -> bool:
        return self.reads.role is Role.ADMIN

    @property
    def is_guest(self) -> bool:
        return self.reads.role is Role.GUEST

    def may_change(self, name: str) -> bool:
        return self.changes is not None and self.changes.reaches(name)

    def for_route(self, access: Access) -> Identity:
        """The rights with which to serve a route. Raises if the visitor has none that will do."""
        for identity in (self.reads, self.changes):
            if identity and identity.role in access.value:
                return identity
        needed = " or ".join(role for role in access.value if role.is_named)
        role = (self.changes or self.reads).role
        raise AccessDeniedError(f"{self.reads.name} has the role {role}, and this takes {needed}")


@contextmanager
def acting_as(identity: Identity) -> Iterator[None]:
    """Make this task's calls to the services, and those of the tasks that it starts, as someone."""
    acting = Acting(identity.token_id, identity.name, namespaces=identity.namespaces)
    if identity.job:
        acting = replace(acting, job=identity.job)
    elif identity.role:
        acting = replace(acting, role=identity.role)
    before = _acting.set(acting), default_namespace.set(identity.default_namespace)
    try:
        yield
    finally:
        _acting.reset(before[0])
        default_namespace.reset(before[1])


def acting_headers() -> dict[str, str]:
    """Raises outside of `acting_as`, so no page can use the console's own rights by mistake."""
    return _acting.get().headers()
