"""Takes a visitor's identity from the operator's sign-in proxy, such as oauth2-proxy.

Any caller can send the proxy's headers, and on a shared machine any user can call from the proxy's
address. So the headers count only beside a secret that the proxy alone has.
"""

import base64
import hmac
from collections.abc import Collection, Sequence
from contextlib import suppress

from aiohttp import web

from trimtab_console.settings import ConsoleSettings, ProxyRule
from trimtab_console.visitors import Visitor
from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError
from trimtab_core.names import check_identifier
from trimtab_runtime.access import Identity

_SECRET_HEADER = "X-Trimtab-Proxy-Secret"
_GROUPS_HEADER = "X-Forwarded-Groups"


def visitor_by_proxy(settings: ConsoleSettings, request: web.Request) -> Visitor | None:
    """None unless the request comes from the proxy, and names a user."""
    secret, header = (
        settings.console_proxy_secret.get_secret_value(),
        settings.console_proxy_user_header,
    )
    if not (secret and _shows(secret, request) and request.headers.get(header)):
        return None
    if len(request.headers.getall(header)) > 1:
        raise AccessDeniedError(f"{header}: came twice; have the proxy replace the browser's own")
    groups = ",".join(request.headers.getall(_GROUPS_HEADER, [])).split(",")
    user = check_identifier(request.headers[header], header)
    return visitor_of(user, {group.strip() for group in groups}, settings.console_proxy_roles)


def visitor_of(user: str, groups: Collection[str], rules: Sequence[ProxyRule]) -> Visitor:
    """Each rule that matches adds its namespaces, with its own role and no higher one."""
    matching = [rule for rule in rules if rule.user == user or rule.group in groups]
    if not matching:
        raise AccessDeniedError(
            f"{user} has no role in Trimtab; ask its operator to add you or a group of yours to "
            "TRIMTAB_CONSOLE_PROXY_ROLES"
        )
    if any(rule.role == "admin" for rule in matching):
        admin = Identity(user, Role.ADMIN)
        return Visitor(admin, admin, by_proxy=True)
    memberships = [rule for rule in matching if rule.role == "member"]
    member = Identity(user, Role.MEMBER, _namespaces(memberships)) if memberships else None
    return Visitor(Identity(user, Role.VIEWER, _namespaces(matching)), member, by_proxy=True)


def _namespaces(rules: Sequence[ProxyRule]) -> frozenset[str] | None:
    namespaces = frozenset(namespace for rule in rules for namespace in rule.namespaces)
    return None if "*" in namespaces else namespaces


def _shows(secret: str, request: web.Request) -> bool:
    """oauth2-proxy's flags can add no header, but --basic-auth-password sends a password."""
    given = request.headers.get(_SECRET_HEADER, "").encode(errors="replace")
    scheme, _, login = request.headers.get("Authorization", "").partition(" ")
    if not given and scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(login).partition(b":")[2]
    return hmac.compare_digest(given, secret.encode())
