"""Tells a mistaken placeholder in a `tune` command from braces that are the command's own."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath

from trimtab_core.errors import InvalidInputError

_NAME = r"[^\W\d][\w.-]{0,199}"
# A name in single or double braces, perhaps with spaces, a Go template's dot or a Python format.
# After $, %, @ or #, braces are those of a shell, curl, Perl or Ruby.
_BRACED = re.compile(
    rf"(?<![$%@#{{])(?P<twice>\{{)?\{{ {{0,9}}\.?(?P<name>{_NAME})"
    r"(?:![rsa]|:[<>^\d.,]{0,9}[dfegs])? {0,9}\}(?(twice)\})"
)
# A name that a program in the command gives a value: `n = 1`, `for n in`, `as n`, `{'n': 1}`.
_BOUND = re.compile(
    rf"(?<![\w.{{-])(?:(?:as|import) (?P<taken>{_NAME})"
    rf"|(?P<set>{_NAME})(?:[\"']? ?(?::=|[=:,)]) ?[\"']?| in ))"
)
# What may stand before a value in its word. The `-I` of xargs takes braces of its own.
_KEY = re.compile(r"([\w.+-]+=|-(?!I)[A-Za-z])?")
_FLAG_BEFORE = re.compile(r"(?:^|\s)(--?[A-Za-z][\w.-]*)[= ]\Z")
_TAKES_A_FORMAT = re.compile(r"format|fmt|template|pattern|replace|^-I$", re.IGNORECASE)
# In these languages, `{name}` is a whole program.
_LANGUAGES = frozenset(("awk", "gawk", "mawk", "nawk", "jq", "yq"))
_FLAG_REACH = 100


def check_placeholders(words: Sequence[str], names: Collection[str], used: Collection[str]) -> None:
    """`names` are the parameters, of which `used` have a placeholder."""
    bound = {name for word in words for name in _bound_in(word, names)}
    own: set[str] = set()
    in_a_program = False
    for before, word in _with_the_word_before(words):
        in_a_program = in_a_program or PurePath(before).name in _LANGUAGES
        flag = word.partition("=")[0] if word.startswith("-") else before
        is_format = flag.startswith("-") and bool(_TAKES_A_FORMAT.search(flag))
        for match in _BRACED.finditer(word):
            text, name = match[0], match["name"]
            is_variable = name.partition(".")[0] in bound and not (match["twice"] and name in names)
            if text[1:-1] in names or text in own or is_variable or ".." in name:
                continue
            if (meant := _meant(name, names, used)) and not (is_format and meant in used):
                raise _mistake(text, meant, used)
            if _is_an_argument(word, match) and not (is_format or in_a_program):
                raise _unknown(text, name, names)
            own.add(text)


def _with_the_word_before(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for index, word in enumerate(words):
        before, closing = words[index - 1] if index else "", words[index + 2 : index + 3]
        # Without quotes, a shell makes three words of `{ name }`.
        is_split = word.endswith("{") and closing and closing[0].startswith("}")
        yield before, " ".join(words[index : index + 3]) if is_split else word


def _bound_in(word: str, names: Collection[str]) -> set[str]:
    """`n={n}` prints a value and sets none, unless `n` is a parameter."""
    return {
        name
        for match in _BOUND.finditer(word)
        if (name := match["taken"] or match["set"]) in names
        or not ((after := _BRACED.match(word, match.end())) and after["name"] == name)
    }


def _is_an_argument(word: str, match: re.Match[str]) -> bool:
    """Whether the braces are a whole word, the value of `key=`, or a flag's value in a script."""
    lead = word[max(0, match.start() - _FLAG_REACH) : match.start()]
    if match.end() == len(word) and match.start() <= _FLAG_REACH and _KEY.fullmatch(lead):
        return True
    flag = _FLAG_BEFORE.search(lead)
    ends = word[match.end() : match.end() + 1] in " \t\n;&|)"
    return bool(flag and ends and not _TAKES_A_FORMAT.search(flag[1]))


def _meant(name: str, names: Collection[str], used: Collection[str]) -> str | None:
    plain = {_plain(each): each for each in names}
    if close := difflib.get_close_matches(_plain(name), plain, 1, cutoff=0.8):
        return plain[close[0]]
    # `{size}` stands for `batch_size`, or `{num_threads}` for `threads`, if nothing else does.
    parts = set(_plain(name).split("_"))
    for spelling, parameter in plain.items():
        theirs = set(spelling.split("_"))
        if parameter not in used and (parts <= theirs or theirs <= parts):
            return parameter
    return None


def _plain(name: str) -> str:
    return re.sub("[.-]", "_", name.casefold())


def _mistake(text: str, meant: str, used: Collection[str]) -> Exception:
    if meant not in used:
        return InvalidInputError(
            f"param {meant}: the command has no {{{meant}}}, but it has {text}; "
            f"write {{{meant}}}{_way_to_keep(text)}"
        )
    return InvalidInputError(
        f"command: {text} is not a placeholder; write {{{meant}}}{_way_to_keep(text)}"
    )


def _unknown(text: str, name: str, names: Collection[str]) -> Exception:
    return InvalidInputError(
        f"command: {text} names no parameter; use one of {', '.join(names)[:200]}, "
        f"or add --param {name}=VALUES{_way_to_keep(text)}"
    )


def _way_to_keep(text: str) -> str:
    return f". To pass the text as it is, add --param 'text={text}' and write {{text}}"
