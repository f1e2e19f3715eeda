"""Reads the user's prompts, in the shapes that data sets, logs and other load tools have."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab_cli.load.llm.prompts import Prompt
from trimtab_core.errors import InvalidInputError
from trimtab_core.files import exact_text, read_bytes

MAX_TOKENS = 10_000_000
_MAX_BYTES = 256 * 2**20
_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("prompt", "text", "text_input", "question", "input", "inputs")
_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "output_tokens", "output_length")
_PASSED_ON = ("tools", "tool_choice", "response_format", "temperature", "top_p", "stop")
# ShareGPT's names for the roles.
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
# Joining files leaves byte order marks between the lines, and DOS's tools end a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def read_prompts(file: Path, output_tokens: int, *, chat: bool) -> list[Prompt]:
    """`output_tokens` is for the prompts that state no length of their own."""
    content = read_bytes(file, "--prompts", _MAX_BYTES, "keep a sample of its lines")
    prompts = []
    try:
        for place, value in _values(exact_text(content, "the file")):
            try:
                prompts.append(_prompt(value, output_tokens, chat))
            except InvalidInputError as error:
                raise InvalidInputError(f"{place}: {error}") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"--prompts: {file}: {error}") from None
    if not prompts:
        raise InvalidInputError(f'--prompts: {file} is empty; write lines like {{"prompt": "Hi"}}')
    # A short load uses only the first prompts, which in a sorted file are not typical.
    random.Random(0).shuffle(prompts)
    return prompts


def _values(text: str) -> Iterator[tuple[str, Any]]:
    """Each value and its place. A value may take several lines, or be an item of one array."""
    # pandas gives a missing number as NaN.
    decoder, at, line, counted = (
        json.JSONDecoder(strict=False, parse_constant=lambda _: None),
        0,
        1,
        0,
    )
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            raise InvalidInputError(
                f'line {line}: not JSON; write each line like {{"prompt": "Hi"}}'
            ) from None
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _is_chat(value: Any) -> bool:
    match value:
        case [{"role": _} | {"from": _}, *_]:
            return True
    return False


def _prompt(value: Any, output_tokens: int, chat: bool) -> Prompt:
    match value:
        # A line of a file for OpenAI's Batch API.
        case {"body": dict(row)} | dict(row):
            row = {key.strip().lower(): each for key, each in row.items() if each is not None}
        case _:
            row = {"prompt": value}
    content = _content(row)
    if not chat and not isinstance(content, str):
        raise InvalidInputError("messages need the chat API; leave out --endpoint completions")
    fields = {key: row[key] for key in _PASSED_ON if key in row}
    return Prompt(content, _length(row) or output_tokens, fields)


def _content(row: dict[str, Any]) -> str | list[dict[str, Any]]:
    # Alpaca's `input` is only the material for its `instruction`.
    if isinstance(row.get("instruction"), str) and "prompt" not in row:
        row = {**row, "prompt": f"{row['instruction']}\n\n{row.get('input', '')}".strip()}
    for key in (*_CHAT_KEYS, *_TEXT_KEYS):
        if _is_chat(value := row.get(key)):
            return _messages(row[key])
        if key in _TEXT_KEYS and isinstance(value, str) and value.strip():
            return value
    raise InvalidInputError('no prompt; give text as "prompt", or a chat as "messages"')


def _messages(turns: list[Any]) -> list[dict[str, Any]]:
    messages = []
    for turn in turns:
        match turn:
            case {"from": str(role), "value": str(text)}:
                messages.append({"role": _ROLES.get(role, role), "content": text})
            case {"role": str()} if isinstance(turn.get("content"), str | list | None):
                messages.append(turn)
            case _:
                raise InvalidInputError('write each message like {"role": "user", "content": "Hi"}')
    # A file for training ends each chat with the answer, which is the server's to give.
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def _length(row: dict[str, Any]) -> int:
    for key in _LENGTH_KEYS:
        if key in row:
            # A table's export may write 64 as "64" or as 64.0.
            digits = re.fullmatch(r"([0-9]{1,8})(?:\.0*)?", str(row[key]).strip())
            if not digits or not 1 <= int(digits[1]) <= MAX_TOKENS:
                raise InvalidInputError(f"{key} must be a whole number from 1 to {MAX_TOKENS:,}")
            return int(digits[1])
    return 0
