"""The header with which an admin's client, such as the console, calls as someone who may do less.

The services then apply that identity's role and namespaces, and record changes under its name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

from trimtab_core.access.roles import Role
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, check_namespace, full_name

HEADER = "trimtab-as"


@dataclass(frozen=True)
class Acting:
    """Either a token, by the `token_id` that GetCaller gave for it, or a user of another system.

    A token's revocation, expiry and rotation hold for whoever acts as it.
    """

    token_id: str = ""
    name: str = ""
    role: Role = Role.VIEWER
    # None means all, and an empty set means none.
    namespaces: frozenset[str] | None = frozenset()
    # Narrows either kind to a guest, who may only read this NAMESPACE/NAME.
    job: str = ""

    def headers(self) -> dict[str, str]:
        namespaces = None if self.namespaces is None else sorted(self.namespaces)
        return {HEADER: json.dumps({**vars(self), "namespaces": namespaces})}

    @classmethod
    def from_header(cls, value: str) -> Acting:
        try:
            given = cls(**json.loads(value))
            names, role = given.namespaces, Role(given.role)
            if isinstance(names, str) or (role is Role.ADMIN and names is not None):
                raise ValueError("namespaces must be a list, or null, as an admin's must be")
            return cls(
                str(given.token_id),
                "" if given.token_id else check_identifier(given.name, f"{HEADER}: name"),
                role,
                None if names is None else frozenset(check_namespace(n, HEADER) for n in names),
                full_name(given.job, f"{HEADER}: job") if given.job else "",
            )
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidInputError(
                f"{HEADER}: must be JSON with token_id, or with name, role and namespaces ({error})"
            ) from None
