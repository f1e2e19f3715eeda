"""Where an OpenAI-compatible server takes requests, and what every request to it carries."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from trimtab_cli.load.llm.prompts import Prompt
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

    def masked(self, text: str) -> str:
        """A server's words, fit to show. Some repeat the key that they refuse."""
        for _, value in self.target.headers:
            if len(secret := value.rpartition(" ")[2]) > 3 and secret != "application/json":
                text = text.replace(secret, MASK)
        return " ".join(mask_text(text).split())[:_LONGEST_DETAIL]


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
    if not has_login and (key := _key(environment, key_variable)):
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
    )


def _key(environment: Mapping[str, str], variable: str) -> str:
    key = environment.get(variable or _KEY_VARIABLE, "").strip()
    # The option's value is never repeated, as it may be the key itself.
    if variable and not key:
        raise InvalidInputError(
            "--api-key-env: no such variable is set; give the name of the one that holds the key"
        )
    if not (key.isascii() and key.isprintable()):
        raise InvalidInputError("--api-key-env: the variable must hold only the key, on one line")
    return key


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
