"""CPE's names, hashes, ids and labels."""

import hashlib
import re
from collections.abc import Container, Mapping
from itertools import count

from trimtab_core.errors import InvalidInputError

FIRST_BUILD = "init"
_MAX_LABEL_CHARACTERS = 60
_SAFE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+@-]*")


def check_name(text: str, field: str, longest: int = 253) -> str:
    """Refuse text that is unsafe in a log's key, a file's name or a job's command."""
    if not _SAFE.fullmatch(text) or len(text) > longest:
        raise InvalidInputError(
            f"{field}: {text[:60]!r} must start with a letter or a digit, and have at most "
            f"{longest} letters, digits and . _ + @ -"
        )
    return text


def pairs_id(values: Mapping[str, str]) -> str:
    """A scenarioID or a configID."""
    return ";".join(f"{name}={values[name]}" for name in sorted(values))


def job_hash(values: Mapping[str, str], build: str, run: int) -> str:
    """32-bit FNV-1a."""
    digest = 0x811C9DC5
    for byte in f"{';' if values else ''}{pairs_id(values)}-bc-{build}-rp-{run}".encode():
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return str(digest)


def job_name(benchmark: str, digest: str, taken: Container[str] = ()) -> str:
    """One large matrix in a hundred has two jobs of one hash. The later one gets a suffix."""
    names = (f"{benchmark}-cpeh-{digest}{f'-{n}' if n > 1 else ''}" for n in count(1))
    return next(name for name in names if name not in taken)


def pod_name(job: str, benchmark_uid: str) -> str:
    """The suffix keeps apart the logs of two benchmarks of one name, as a key has no namespace."""
    return f"{job}-{hashlib.sha256(f'{benchmark_uid}/{job}'.encode()).hexdigest()[:5]}"


def job_labels(benchmark: str, values: Mapping[str, str], build: str, run: int) -> dict[str, str]:
    return {name: _label(value) for name, value in values.items()} | {
        "cpe-benchmark": benchmark,
        "cpe-jobhash": job_hash(values, build, run),
        "build": _label(build),
        "repno": str(run),
    }


def _label(text: str) -> str:
    """Kubernetes takes no label with a dash at either end."""
    return re.sub(r"[^A-Za-z0-9]", "-", text)[-_MAX_LABEL_CHARACTERS:].strip("-")
