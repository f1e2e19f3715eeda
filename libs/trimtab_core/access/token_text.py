"""How tokens are spelt: `trimtab_SECRET`, or `trimtab_SECRET.NAMESPACE` with one namespace.

The namespace at the end lets a client complete bare names without asking a service. It grants
nothing: the digest is of the whole text, so a token with another ending is an unknown one.
"""

import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import read_secret
from trimtab_core.names import DEFAULT_NAMESPACE, escape

# Holds the token with which a local trial's client saves its result.
RESULT_TOKEN_VARIABLE = "TRIMTAB_RESULT_TOKEN"

_TOKEN = re.compile(r"trimtab_(trial_)?[0-9a-f]{48}(?:\.([\w%-]+))?", re.ASCII)


def new_token(namespaces: Sequence[str]) -> str:
    ending = f".{escape(namespaces[0])}" if len(namespaces) == 1 else ""
    return f"trimtab_{secrets.token_hex(24)}{ending}"


def trial_token(key: str, namespace: str) -> str:
    signature = hmac.new(key.encode(), f"trials of {namespace}".encode(), "sha256").hexdigest()
    return f"trimtab_trial_{signature[:48]}.{escape(namespace)}"


def is_named(token: str) -> bool:
    return (match := _TOKEN.fullmatch(token)) is not None and not match[1]


def holds_a_token(text: str) -> bool:
    return _TOKEN.search(text) is not None


def namespace_in(token: str) -> str | None:
    match = _TOKEN.fullmatch(token)
    return unquote(match[2]) if match and match[2] else None


def digest(token: str) -> str:
    """A token has 192 random bits, so a slow hash would protect it no better."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def own_namespace() -> str:
    """The namespace of this process's bare names. A token that cannot be read fails elsewhere."""
    token = os.environ.get("TRIMTAB_TOKEN", "")
    if not token and (path := os.environ.get("TRIMTAB_TOKEN_FILE")):
        with suppress(InvalidInputError):
            token = read_secret(path, "TRIMTAB_TOKEN_FILE")
    return namespace_in(token.strip()) or DEFAULT_NAMESPACE
