"""Finds and masks the secrets in commands and in free text. It uses only the standard library.

A secret is told by the name that it is given, by its place in a URL, by its shape, or by being
known already. No pattern looks far without consuming what it has seen, so time is linear.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from trimtab_core.secret_names import KEYWORDS, is_secret, looks_random

MASK = "***"
Span = tuple[int, int]

# A command is searched as one text, with this between its words. No argument can hold it.
_GAP = "\0"
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_LONGEST_NAME = 80
_ENOUGH_TO_JUDGE = 256
_QUOTE = r"""\\{0,3}["']"""

_NAMED = re.compile(
    rf"""(?:{KEYWORDS})[\w.-]{{0,40}}(?P<closed>(?:{_QUOTE})?\]?)(?:
        (?P<entry>\s{{0,80}},?\s{{0,80}}(?:{_QUOTE})?value(?:{_QUOTE})?:[ ]{{0,8}})
        | (?P<equals>[ ]{{1,8}}=[ ]{{1,8}}|=(?!=))
        | (?P<colon>[ ]?:[ \t]{{0,40}})
        | (?P<next>\0|,\s{{0,80}}|\r?\n[ ]{{0,80}}-[ ]+|[ \t]+(?:\\\n\s*)?)
    )""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_SCHEME = r"(?:(?:Bearer|Basic|Token|Api-?Key)[ ]+)?"
_VALUE = re.compile(
    rf"""(?P<quote>{_QUOTE}){_SCHEME}(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n\0]))*)
    | {_SCHEME}(?P<bare>(?:(?!&&|\{{\{{|[,;&][\w.-]{{1,40}}[=:]|{_QUOTE})[^\s\0`])*)""",
    re.IGNORECASE | re.VERBOSE,
)
_REST_OF_WORD = re.compile(rf"{_SCHEME}(?P<bare>[^\0]*)", re.IGNORECASE)
_REST_OF_HEADER = re.compile(r"""(?P<bare>[^\r\n\0"']*)""")
_END_OF_ITEM = re.compile(r"""[ \t]{0,40}(?:[\r\n\0,}#"'\\]|\Z)""")
_OF_A_MODELS_TOKEN = re.compile(r"(?i)\b(?:next|first|last|predicted|sampled|eos|pad) token\Z")
_SHELL_FLAG = re.compile(r"(?:\A|\0)-[a-z]{0,3}c\0\Z")

# Each pattern's one group is the secret.
_BY_PLACE = [
    re.compile(pattern)
    for pattern in (
        r"""://[^\s\0/:"'\[]{0,128}:(?!\d{1,5}[/?,"'])([^\s\0/"]{1,2048}|[^\s\0@"]{1,256})@""",
        r"://((?=[a-zA-Z_-]{0,64}\d)[\w-]{20,256})(?::|:x-oauth-basic)?@",
        r"https?://((?=[a-zA-Z_-]{0,64}\d)(?=[a-z\d_-]{0,64}[A-Z])[\w-]{10,19})@",
        r"""\w:([^\s\0"':@]{1,256})@(?:tcp|unix)\(""",
        r"""configure[ \0]set[ \0]\w{0,20}(?:secret_access_key|token)[ \0]["']?([^\s\0"';]+)""",
        r"""(?:echo|printf) (?:-n )?["']?([^\s\0"']{1,2048})["']? ?\|"""
        r"[^\n;&|]{0,200}--password-stdin",
        r"(?:Bearer|bearer) +((?=[\w.~+/-]{0,64}\d)[\w.~+/=-]{8,})",
        r"""-(?:(?<![\w-]-)u|-user|-proxy-user)[ =\0]["']?(?!\d+:)[\w.@-]{1,128}:"""
        r"""(?!/)([^\s\0"']+)""",
        r"""(?:mysql|mariadb)[^\n;&|]{0,200}?[ \0]-p["']?([^\s\0"']*[^\s\0"';])""",
        r"""(?:sshpass|login)(?:[ \0][^\n;&|]{0,200}?)??[ \0]-p[ \0]["']?([^\s\0"']*[^\s\0"';])""",
        r"""redis-(?:cli|benchmark)[^\n;&|]{0,200}?[ \0]-a[ \0]["']?([^\s\0"']*[^\s\0"';])""",
        r"wandb[ \0]login[ \0](?:--relogin[ \0])?(\w[\w-]{19,})",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
        r"PRIVATE KEY-----\s{0,4}((?:[\w+/=\s\\:,]|-(?!-))+)(?:-----END|\Z)",
    )
]
# A variable of a pod whose value comes before its name.
_VALUE_FIRST = re.compile(
    r"""(?:- |\{ ?)["']?value["']?: ?["']?(?P<value>[^\s\0"',]{1,2048})["']?,?\s{1,80}"""
    r"""["']?name["']?: ?["']?(?P<name>\w{1,80})"""
)
_BY_SHAPE = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|gh[opsur]|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}
        | (?:sk-|github_pat_|glpat-|xox[abeprs]-|xai-|nvapi-|pypi-|wandb_v1_|ya29\.|AIza)
          (?=[\w-]{0,40}[A-Z0-9])[\w-]{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}
        | trimtab_(?:trial_)?[0-9a-f]{48}
        | dapi[0-9a-f]{32}
        | eyJ[\w-]{8,200}\.eyJ[\w.-]{8,}
    )""",
    re.VERBOSE | re.ASCII,
)


class Masker:
    """Masks the secrets that it finds, and the `known` ones unless they could be plain words.

    `replace` is given each secret that is found, and returns what takes its place.
    """

    def __init__(
        self, known: Iterable[str] = (), replace: Callable[[str], str] = lambda _: MASK
    ) -> None:
        forms = {form for secret in known for form in _forms_of(secret)}
        self._known = [form for form in forms if looks_random(form, shortest=6)]
        self._replace = replace

    def text(self, text: str) -> str:
        pieces, done = [], 0
        for start, end in _merged([*_spans(text), *self._known_spans(text)]):
            pieces += [text[done:start], self._replace(text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])

    def output(self, lines: bytes) -> bytes:
        """Mask whole lines that a program printed. What is not a secret stays byte for byte."""
        return self.text(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def command(self, words: Sequence[str]) -> list[str]:
        if any(_GAP in word for word in words):
            return [self.text(word) for word in words]
        return self.text(_GAP.join(["", *words])).split(_GAP)[1:]

    def named(self, name: str, value: str) -> str:
        """Mask the value of a variable or of a field."""
        return self._replace(value) if is_secret(name, value) else self.text(value)

    def document(self, value: Any, name: str = "") -> Any:
        """Mask JSON-like data. A list of texts may be a command, and a mapping a variable."""
        if isinstance(value, str):
            return self.named(name, value)
        if isinstance(value, list):
            if all(isinstance(item, str) and not is_secret(name, item) for item in value):
                return self.command(value)
            return [self.document(item, name) for item in value]
        if isinstance(value, dict):
            names = dict.fromkeys(("value", "values"), str(value.get("name", "")))
            return {
                key: self.document(item, names.get(key, str(key))) for key, item in value.items()
            }
        return value

    def json(self, text: str) -> str:
        """Mask a JSON text, which may be empty. One with no secret stays as it was written."""
        if text and (after := self.document(before := json.loads(text))) != before:
            return json.dumps(after)
        return text

    def _known_spans(self, text: str) -> Iterator[Span]:
        for secret in self._known:
            start = text.find(secret)
            while start >= 0:
                yield start, start + len(secret)
                start = text.find(secret, start + len(secret))


def mask_text(text: str) -> str:
    return Masker().text(text)


def secrets_in(words: Sequence[str] = (), environment: Mapping[str, str] | None = None) -> set[str]:
    """The secrets that a process was given, and may therefore print."""
    found: set[str] = set()

    def note(secret: str) -> str:
        found.add(secret)
        return MASK

    finder = Masker(replace=note)
    finder.command(words)
    for name, value in (environment or {}).items():
        finder.named(name, value)
    return found


def _forms_of(secret: str) -> set[str]:
    """A secret's spellings: plain, in a URL, quoted, and line by line as output is read."""
    data = secret.encode(errors="replace")
    forms = {unquote(secret), quote(data, safe=""), quote_plus(data), *secret.splitlines()}
    forms |= {json.dumps(secret, ensure_ascii=each)[1:-1] for each in (True, False)}
    for shown in (repr(secret)[1:-1], repr(data)[2:-1]):
        # Python escapes an apostrophe only if the text around it has double quotes too.
        forms |= {shown, re.sub(r"\\?'", r"\\'", shown)}
    return {form.strip() for form in forms if _GAP not in form}


def _spans(text: str) -> Iterator[Span]:
    yield from _named_spans(text)
    yield from (match.span() for match in _BY_SHAPE.finditer(text))
    for match in _VALUE_FIRST.finditer(text):
        if is_secret(match["name"], match["value"]):
            yield match.span("value")
    for pattern in _BY_PLACE:
        yield from (m.span(1) for m in pattern.finditer(text) if is_secret("password", m[1]))


def _named_spans(text: str) -> Iterator[Span]:
    position = 0
    while match := _NAMED.search(text, position):
        position = match.start("closed")
        if span := _span_after(match):
            yield span
            position = span[1]


def _span_after(match: re.Match[str]) -> Span | None:
    """Where the value of the name that `match` has found is, if that is a secret."""
    text, at, name_end = match.string, match.end(), match.start("closed")
    before = text[max(0, match.start() - _LONGEST_NAME) : match.start()]
    lead = before.rstrip(_NAME_CHARACTERS)
    name = before[len(lead) :] + text[match.start() : name_end]
    if match["next"] and (not name.startswith("-") or text.startswith("-", at)):
        return None
    if match["colon"] and _OF_A_MODELS_TOKEN.search(lead + name):
        return None
    is_word = lead.rstrip("+").endswith(_GAP) and not _SHELL_FLAG.search(lead)
    pattern = _VALUE
    if match["next"] == _GAP or (is_word and match["equals"] == "=" and name.startswith("-")):
        pattern = _REST_OF_WORD
    elif match["colon"] and not match["closed"] and name.lower().endswith("cookie"):
        pattern = _REST_OF_HEADER
    elif is_word and match["equals"] == "=" and not text.startswith(("'", '"'), at):
        pattern = _REST_OF_WORD
    start, end = _value_at(pattern, text, at, at + _ENOUGH_TO_JUDGE)
    value = text[start:end]
    # Prose has colons too, as in "password: it is too short".
    is_prose = match["colon"] and start == at and not _END_OF_ITEM.match(text, end)
    if is_prose and not looks_random(value, shortest=6):
        return None
    in_url = lead.endswith(("?", "&"))
    if not is_secret(name, value, in_url=in_url, may_be_switch=bool(match["next"])):
        return None
    return _value_at(pattern, text, at, len(text))


def _value_at(pattern: re.Pattern[str], text: str, start: int, limit: int) -> Span:
    match = pattern.match(text, start, limit)
    assert match is not None
    if match["bare"] is None:
        return match.span("quoted")
    # What closes the text around a value is no part of it.
    value = match["bare"].rstrip(",;)]}\\") if pattern is _VALUE else match["bare"]
    return match.start("bare"), match.start("bare") + len(value)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
