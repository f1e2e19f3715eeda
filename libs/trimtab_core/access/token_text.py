"""How tokens are spelt: `trimtab_SECRET`, or `trimtab_SECRET.NAMESPACE` with one namespace.

The namespace at the end lets a client complete bare names without asking a service. It grants
nothing: the digest is of the whole text, so a token with another ending is an unknown one.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from urllib.parse import unquote

from trimtab_core.names import escape

_TOKEN = re.compile(r"trimtab_(trial_)?[0-9a-f]{48}(?:\.([\w%-]+))?", re.ASCII)


def new_token(namespaces: Sequence[str]) -> str:
    ending = f".{escape(namespaces[0])}" if len(namespaces) == 1 else ""
    return f"trimtab_{secrets.token_hex(24)}{ending}"


def trial_token(key: str, namespace: str) -> str:
    signature = hmac.new(key.encode(), f"trials of {namespace}".encode(), "sha256").hexdigest()
    return f"trimtab_trial_{signature[:48]}.{escape(namespace)}"


def is_named(token: str) -> bool:
    return (match := _TOKEN.fullmatch(token)) is not None and not match[1]


def namespace_in(token: str) -> str | None:
    match = _TOKEN.fullmatch(token)
    return unquote(match[2]) if match and match[2] else None


def digest(token: str) -> str:
    """A token has 192 random bits, so a slow hash would protect it no better."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
