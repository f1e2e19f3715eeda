"""The caller of an RPC or a route, and the namespaces that it reaches."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError, UnauthenticatedError
from trimtab_core.names import DEFAULT_NAMESPACE, default_namespace


@dataclass(frozen=True)
class Identity:
    name: str
    # None for a caller of an open API that has shown no token.
    role: Role | None
    # None means all.
    namespaces: frozenset[str] | None = None
    # The teams' namespaces that a caller without a token must keep out of.
    barred: frozenset[str] = frozenset()
    # The namespace of the pod that calls without a token, if any.
    own: frozenset[str] = frozenset()
    # The one job of a guest.
    job: str = ""
    # Stands for the token's secret in `acting_as_token`. It is no secret itself.
    token_id: str = ""
    # The secret has been rotated away, and serves only the runs that are under way.
    is_retired: bool = False

    @property
    def reaches_all(self) -> bool:
        return self.namespaces is None and not self.barred

    @property
    def default_namespace(self) -> str:
        """The namespace of the bare names that this caller sends."""
        if self.namespaces is not None and len(self.namespaces) == 1:
            return min(self.namespaces)
        return DEFAULT_NAMESPACE

    def reaches(self, name: str) -> bool:
        """Whether the job, experiment or trial with this NAMESPACE/NAME is the caller's."""
        if self.job:
            return name == self.job
        namespace = name.partition("/")[0]
        if self.namespaces is None:
            return namespace not in self.barred
        return namespace in self.namespaces

    def require(self, name: str, field: str) -> str:
        """Return a NAMESPACE/NAME that the caller gave, or raise if it is not the caller's.

        The error repeats the name. For a name that was found by an id, use `reaches`, and answer
        as if the id were unknown.
        """
        if self.reaches(name):
            return name
        if self.role is None:
            raise UnauthenticatedError(
                f"{field}: {name[:300]} is in a team's namespace; send one of that team's tokens"
            )
        own = self.job or ", ".join(sorted(self.namespaces or ())) or "no namespace"
        raise AccessDeniedError(
            f"{field}: {self.name} does not reach {name[:300]}, only {own}; give another name, or "
            "use another token"
        )

    def query(self, field: str) -> dict[str, Any]:
        """The MongoDB query for the documents whose `field` is a name that the caller reaches."""
        if self.job or self.namespaces == frozenset():
            return {"$or": [{field: {"$in": [self.job] if self.job else []}}]}
        ranges = [{field: in_namespace(each)} for each in sorted(self.namespaces or self.barred)]
        return {"$or" if self.namespaces else "$nor": ranges} if ranges else {}


def in_namespace(namespace: str) -> dict[str, str]:
    """MongoDB's condition for the names in a namespace. It is a range, since "0" follows "/"."""
    return {"$gte": f"{namespace}/", "$lt": f"{namespace}0"}


SERVICES = Identity("trimtab", Role.ADMIN)

_caller: ContextVar[Identity] = ContextVar("caller", default=SERVICES)


def caller() -> Identity:
    """Who made the current call. Outside of any call, it is the service itself.

    A task inherits the caller of the code that starts it. So ask in the handler, and pass the
    answer to whatever is shared between calls.
    """
    return _caller.get()


def set_caller(identity: Identity) -> None:
    _caller.set(identity)
    default_namespace.set(identity.default_namespace)
