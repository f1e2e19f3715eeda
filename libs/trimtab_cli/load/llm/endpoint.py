"""Where an OpenAI-compatible server takes requests, and what every request to it carries."""

import ipaddress
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import SplitResult, urlsplit

from trimtab_cli.load.llm.prompts import Prompt
from trimtab_cli.load.llm.reply import Reply
from trimtab_cli.load.target import Target
from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import MASK, mask_text

_ROUTES = {"chat": "/chat/completions", "completions": "/completions"}
_KEY_VARIABLE = "OPENAI_API_KEY"
_OURS_TO_SET = ("messages", "prompt", "stream", "n", "max_tokens", "max_completion_tokens")
_LONGEST_DETAIL = 400


@dataclass
class Endpoint:
    target: Target
    models_url: str
    is_chat: bool
    model: str
    # The user's own fields, which go into every request.
    fields: dict[str, Any]
    # The fields that we add, until the server refuses them.
    optional: dict[str, Any] = field(default_factory=dict)
    length_field: str = "max_tokens"
    # What the user can do if the server answers 401 or 403.
    key_cure: str = ""

    def body(self, prompt: Prompt) -> bytes:
        content = prompt.content
        if self.is_chat and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        request = {
            "model": self.model,
            "messages" if self.is_chat else "prompt": content,
            self.length_field: prompt.output_tokens,
            "stream": True,
        }
        return json.dumps(request | self.optional | self.fields | prompt.fields).encode()

    def give_way(self, complaint: str) -> bool:
        """Change the request after the server refused it. False if there is nothing to change."""
        if self.length_field == "max_tokens" and re.search(
            r"(?i)unsupported.*max_completion_tokens", complaint
        ):
            self.length_field = "max_completion_tokens"
            return True
        # Not every server says which field it does not know.
        named = [name for name in self.optional if name in complaint]
        for name in (named or list(self.optional))[-1:]:
            del self.optional[name]
            return True
        return False

    def failure(self, reply: Reply) -> str:
        return ": ".join(filter(None, (reply.error, self.masked(reply.detail))))

    def masked(self, text: str) -> str:
        """A server's words, fit to show. Some repeat the key that they refuse."""
        for _, value in self.target.headers:
            if len(secret := value.rpartition(" ")[2]) > 3 and secret != "application/json":
                text = text.replace(secret, MASK)
        return " ".join(mask_text(text).split())[:_LONGEST_DETAIL].rstrip(".")


def read_endpoint(
    target: Target, environment: Mapping[str, str], *, kind: str, model: str, key_variable: str
) -> Endpoint:
    """The target's URL is the server's root, its `/v1`, or one of the routes below that."""
    parts = urlsplit(target.url)
    base = parts.path.rstrip("/")
    typed = next((name for name, route in _ROUTES.items() if base.endswith(route)), "")
    if kind and kind not in _ROUTES:
        raise InvalidInputError(f"--endpoint: {kind!r} must be chat or completions")
    if kind and typed and kind != typed:
        raise InvalidInputError(f"--endpoint: the URL is that of {typed}; give the server's root")
    if typed:
        base = base.removesuffix(_ROUTES[typed])
    else:
        base = base.removesuffix("/v1/models").removesuffix("/v1") + "/v1"
    kind = kind or typed or "chat"
    headers = [pair for pair in target.headers if pair[0].lower() != "content-type"]
    headers.append(("Content-Type", "application/json"))
    has_login = "@" in parts.netloc or any(name.lower() == "authorization" for name, _ in headers)
    key, key_cure = _key(environment, key_variable, parts, has_login=has_login)
    if key:
        headers.append(("Authorization", f"Bearer {key}"))
    url = parts._replace(path=base + _ROUTES[kind]).geturl()
    fields = _fields(target.body)
    return Endpoint(
        replace(target, url=url, method="POST", headers=tuple(headers), body=None),
        models_url=parts._replace(path=f"{base}/models").geturl(),
        is_chat=kind == "chat",
        model=model or str(fields.get("model", "")),
        fields={name: value for name, value in fields.items() if name != "model"},
        optional={"stream_options": {"include_usage": True}},
        key_cure=key_cure,
    )


def _key(
    environment: Mapping[str, str], variable: str, url: SplitResult, *, has_login: bool
) -> tuple[str, str]:
    """The key to send, if any, and the cure for the server's refusal."""
    if has_login:
        if variable:
            raise InvalidInputError(
                "--api-key-env: the URL or --header has a login too; give only one of them"
            )
        return "", "check the login in the URL or --header"
    # The option's value is never repeated, as it may be the key itself.
    if not (key := environment.get(variable or _KEY_VARIABLE, "").strip()):
        if variable:
            raise InvalidInputError(
                "--api-key-env: no such variable is set; name the one that holds the key"
            )
        return "", f"put the key in {_KEY_VARIABLE}, or name its variable with --api-key-env"
    # The default variable may have been set for another service, long before this command.
    if not (variable or url.scheme == "https" or _is_this_machine(url.hostname or "")):
        return "", (
            f"{_KEY_VARIABLE} is not sent to another machine over plain HTTP; "
            f"if it is this server's key, add --api-key-env {_KEY_VARIABLE}"
        )
    if not (key.isascii() and key.isprintable()):
        raise InvalidInputError("--api-key-env: the variable must hold only the key, on one line")
    source = "the variable of --api-key-env" if variable else _KEY_VARIABLE
    return key, f"the key in {source} was sent; check that it is this server's"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # Servers print the address 0.0.0.0 when they start, and people copy it.
    return address.is_loopback or address.is_unspecified


def _fields(body: bytes | None) -> dict[str, Any]:
    try:
        fields = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidInputError(
            "--body: with --api openai it adds fields to every request; "
            """write it like '{"temperature": 0}'"""
        )
    if ours := [name for name in _OURS_TO_SET if name in fields]:
        raise InvalidInputError(
            f"--body: leave out {ours[0]}; every request streams one reply, "
            "and --prompts and --output-tokens say what it asks"
        )
    return fields
