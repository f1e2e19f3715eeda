"""Names of jobs and experiments, and how they are written into subjects and paths."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from urllib.parse import quote

from trimtab_core.errors import InvalidInputError

DEFAULT_NAMESPACE = "default"
# Kubernetes' longest name, so that every job in a cluster has a name here.
MAX_NAME_BYTES = 253
_MAX_LABELS = 100

# The namespace of bare names. For whoever holds a token with one namespace, it is that one.
default_namespace: ContextVar[str] = ContextVar("default_namespace", default=DEFAULT_NAMESPACE)


def full_name(text: str, field: str = "job") -> str:
    """Check `NAMESPACE/NAME` or a bare name, and return the first form."""
    parts = text.split("/")
    if len(parts) > 2 or not all(parts):
        raise InvalidInputError(f"{field}: {text[:300]!r} must be NAME or NAMESPACE/NAME")
    for part in parts:
        check_identifier(part, field)
    return text if len(parts) == 2 else f"{default_namespace.get()}/{text}"


def check_namespace(text: str, field: str) -> str:
    if "/" in text or text == "*":
        raise InvalidInputError(f"{field}: {text[:300]!r} must be one namespace, such as vision")
    return check_identifier(text, field)


def check_identifier(text: str, field: str) -> str:
    """Accept any short, visible text: it is always escaped before it meets any syntax."""
    if not text:
        raise InvalidInputError(f"{field}: must not be empty")
    if not text.isprintable() or text != text.strip():
        raise InvalidInputError(
            f"{field}: {text[:300]!r} has a control character or a space at one end; remove it"
        )
    if len(text.encode()) > MAX_NAME_BYTES:
        raise InvalidInputError(
            f"{field}: {text[:40]!r}... is too long; use at most {MAX_NAME_BYTES} bytes"
        )
    return text


def check_labels(labels: Sequence[str], field: str = "labels") -> list[str]:
    """Check a job's labels, and return them without repeats."""
    if len(labels) > _MAX_LABELS:
        raise InvalidInputError(f"{field}: give at most {_MAX_LABELS}")
    return [check_identifier(label, field) for label in dict.fromkeys(labels)]


def split_labels(text: str, field: str) -> list[str]:
    return check_labels([label.strip() for label in text.split(",") if label.strip()], field)


def closest(typed: str, words: Iterable[str], cutoff: float = 0.65) -> str | None:
    """The word that was probably meant."""
    from difflib import get_close_matches  # Only mistakes pay for the import.

    by_lower = {word.lower(): word for word in words}
    typed = typed[:MAX_NAME_BYTES].lower()
    begun = [word for word in by_lower if len(typed) > 2 and word.startswith(typed)]
    found = sorted(begun, key=len) or get_close_matches(typed, by_lower, 1, cutoff)
    return by_lower[found[0]] if found else None


def closest_name(typed: str, names: Iterable[str]) -> str | None:
    """The NAMESPACE/NAME that was probably meant. Sharing a namespace makes no two names alike."""
    namespace, _, bare = typed.partition("/")
    # Where namespaces share a name, the one that was typed comes last, and wins.
    ordered = sorted(names, key=lambda name: name.startswith(f"{namespace}/"))
    by_bare = {name.partition("/")[2]: name for name in ordered}
    found = bare if bare in by_bare else closest(bare, by_bare, cutoff=0.75)
    return None if found is None else by_bare[found]


def escape(text: str) -> str:
    """Percent-encode all but letters, digits, `_` and `-`: one subject token or file name."""
    return quote(text, safe="").replace(".", "%2E").replace("~", "%7E")
