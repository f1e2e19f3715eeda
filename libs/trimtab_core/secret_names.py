"""Whether a flag, a variable or a field holds a secret, going by its name and its value.

"Token" and "key" are everyday words in machine learning, so those need more than the name.
"""

import re
from functools import lru_cache
from typing import Literal

# Every name of a secret holds one of these.
KEYWORDS = "token|secret|pass|pw|key|auth|credential|cookie|sig|_pat"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORDS = (
    "password",
    "passwd",
    "passphrase",
    "passcode",
    "secret",
    "apikey",
    "accesskey",
    "secretkey",
)
_HEADERS = ("authorization", "cookie")
_DOUBTFUL = (
    "key",
    "keys",
    "auth",
    "credential",
    "credentials",
    "pat",
    "pass",
    "pw",
    "pwd",
    "secrets",
)
# The words before "key" that leave no doubt.
_OF_KEYS = re.compile(
    "api|access|secret|private|auth|account|license|encryption|signing|master|subscription"
)
# The words before "token", "key" or "pass" that make it something else.
_HARMLESS_BEFORE = re.compile(
    "bos|eos|eot|eod|pad|padding|unk|sep|cls|mask|stop|start|end|special|image|video|audio|think|"
    "max|min|per|first|next|last|num|new|prompt|sort|metric|text|label|input|output|target|data|"
    "cache|partition|primary|foreign|group|row|column|parser|performance|topology|object|public|"
    "forward|backward|single|multi|log|result|class|instance|trigger|initializer|placeholder|"
    "modifier|pooling|separator|blank|oov|def"
)
# The last words that make a name one about a secret, as in --api-key-file.
_HARMLESS_LAST = re.compile(
    "file|path|dir|name|env|var|url|uri|endpoint|ref|type|length|stdin|sock|prefix"
)
_SWITCHES = ("no", "use", "ask", "with", "without", "require", "enable", "disable", "skip", "show")
_NUMBER = re.compile(r"[-+]?\d{1,11}(?:\.\d*)?(?:[eE][-+]?\d+)?(?:[a-zA-Zµ%/]{1,3})?")
_NOTHING = frozenset(
    ("", "true", "false", "none", "null", "yes", "no", "on", "off", "|", "|-", ">")
)
# What stands for a value: a variable, a template, a mask, or the start of a nested structure.
_STAND_IN = re.compile(
    r"""\$[({] | \$[A-Z_][A-Z0-9_]*\Z | \$[a-z_]+\Z | \{\{ | \{[\w.-]*(?:[}:]|\Z) | \[(?:\]|\Z)
    | <[^<>]*>\Z | \*+\Z | __SECRET_\d+__\Z | \(hidden | os\.(?:environ|getenv)""",
    re.VERBOSE,
)
_GENERATED = re.compile(r"(?=\D*\d)[\w.+/=-]+")
# Short words and numbers that dots or slashes join: `layers.0.weight`, `data/v2/train.parquet`.
_WORDS_OF_A_PATH = re.compile(r"(?=.*[./])(?:(?:[a-z]{1,12}\d{0,2}|\d{1,5})(?:[./_-]|\Z))+")
_PATH = re.compile(r"(?:[a-z0-9]+:/|~|\.\.?)?/[\w./-]*\Z")


def is_secret(name: str, value: str, *, in_url: bool = False, may_be_switch: bool = False) -> bool:
    """Whether `value` is a secret when it is given under `name`.

    With `may_be_switch`, the value only follows the name, and may have nothing to do with it.
    """
    words = _words(name[-100:])
    if not words or value.lower() in _NOTHING or _STAND_IN.match(value):
        return False
    if in_url and words[-1] in ("sig", "signature", "key", "credential", "auth"):
        return True
    if name in ("key", "keys", "Key"):
        return False  # A field of this name says which entry is meant, as in a label selector.
    match _kind(words, name.isupper()):
        case None:
            return False
        case "password" | "token" if may_be_switch and words[0] in _SWITCHES:
            return looks_random(value)
        case "password":
            return True
        case "unlikely":
            return looks_random(value) and bool(_GENERATED.fullmatch(value))
        case "doubtful" if words[-1] == "key" and _WORDS_OF_A_PATH.fullmatch(value[:256]):
            return False
        case "token":
            return not _NUMBER.fullmatch(value)
    return looks_random(value)


def looks_random(value: str, *, shortest: int = 8) -> bool:
    """Whether a value is no short word, number or path."""
    if len(value) < shortest or _NUMBER.fullmatch(value) or _PATH.match(value):
        return False
    return len(value) >= 12 or not re.fullmatch(r"[A-Z]?[a-z_. -]*|[A-Z_]*", value)


@lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


def _kind(
    words: tuple[str, ...], is_variable: bool
) -> Literal["password", "token", "doubtful", "unlikely"] | None:
    before, last = ("", *words)[-2:]
    if (
        last.endswith(_PASSWORDS)
        or last in _HEADERS
        or (last == "key" and _OF_KEYS.fullmatch(before))
    ):
        return "password"
    if _HARMLESS_LAST.fullmatch(last):
        return None
    if _HARMLESS_BEFORE.fullmatch(before):
        return "unlikely" if last == "token" else None
    if is_variable and words == ("pwd",):
        return None
    if last.endswith("token") or (last in ("pass", "pw", "pwd") and before):
        return "token"
    # As in SECRET_KEY_BASE and HF_TOKEN_WRITE.
    telling = {*_PASSWORDS, *(("token", "key") if is_variable else ())}
    return "doubtful" if last in _DOUBTFUL or telling.intersection(words) else None
