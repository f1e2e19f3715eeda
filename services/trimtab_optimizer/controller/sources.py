"""Which URLs an operator may be installed from, and the objects in its files."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from trimtab_core.errors import AccessDeniedError, InvalidInputError
from trimtab_manifests.reading.yaml_limits import Loader, check_yaml

# No login, escape, query or backslash: nothing that two parsers could read in two ways.
_PLAIN_URL = re.compile(r"https?://[A-Za-z0-9.-]+(:[0-9]+)?(/[A-Za-z0-9._~+/-]*)?")


def checked_prefixes(prefixes: tuple[str, ...]) -> tuple[str, ...]:
    if not all(map(_is_plain, prefixes)):
        raise ValueError("each must be a URL such as https://example.org/operators/, with no login")
    return prefixes


def check_source(url: str, prefixes: Sequence[str]) -> None:
    if not _is_plain(url):
        # The URL is not quoted, since it may hold a password.
        raise AccessDeniedError(
            "a URL to install from must be http or https, with no login, query, % or .. in it"
        )
    if not any(f"{url}/".startswith(f"{prefix.rstrip('/')}/") for prefix in prefixes):
        raise AccessDeniedError(
            f"{url[:300]} is not an allowed source; an administrator can add it to "
            "TRIMTAB_OPERATOR_SOURCES"
        )


def read_objects(file: bytes, url: str) -> list[dict[str, Any]]:
    """The objects in a YAML file. The limits of `read_documents` are too tight for real CRDs."""
    try:
        check_yaml(file, depth=200, values=1_000_000, characters=32 * 2**20)
        documents = list(yaml.load_all(file, Loader))
    except InvalidInputError as error:
        raise InvalidInputError(f"{url}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidInputError(f"{url} is not YAML: {str(error).splitlines()[0]}") from None
    objects: list[Any] = []
    for document in filter(None, documents):
        is_list = isinstance(document, dict) and document.get("kind") == "List"
        objects += document.get("items") or [] if is_list else [document]
    for each in objects:
        match each:
            case {"apiVersion": str(), "kind": str(), "metadata": {"name": str()}}:
                continue
        raise InvalidInputError(f"{url} has a document without apiVersion, kind or metadata.name")
    return objects


def _is_plain(url: str) -> bool:
    return _PLAIN_URL.fullmatch(url) is not None and ".." not in url.split("/")
