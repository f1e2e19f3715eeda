"""A file of YAML or JSON documents as plain data, within limits on its size and depth."""

import json
import re
from typing import Any

import yaml

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import MAX_MANIFEST_BYTES, exact_text
from trimtab_core.units import format_bytes
from trimtab_manifests.reading.yaml_limits import Loader, check_yaml, too_deep

_MAX_DOCUMENTS = 100
_MAX_DEPTH = 50
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 2 * 2**20
_TAG = "tag:yaml.org,2002:"
_ESCAPE = re.compile(r"\\.")


class Unquoted(str):
    """A number or a truth value as it was written, so that `0.10` can still mean "0.10"."""

    __slots__ = ()

    @property
    def typed(self) -> object:
        try:
            value = yaml.safe_load(self)
            json.dumps(value, allow_nan=False)
        except (ValueError, TypeError, yaml.YAMLError):
            return str(self)
        return value


def read_documents(file: bytes) -> list[Any]:
    """Lists of objects, as `kubectl get` prints them, are unpacked."""
    if len(file) > MAX_MANIFEST_BYTES:
        raise InvalidInputError(f"the file is over {format_bytes(MAX_MANIFEST_BYTES)}; split it")
    text = _decoded(file)
    documents = _from_json(text) if text.lstrip()[:1] in ("{", "[") else None
    unpacked = []
    for document in _from_yaml(text) if documents is None else documents:
        if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            document = document.get("items")
        unpacked += document if isinstance(document, list) else [document]
    if not (found := [document for document in unpacked if document is not None]):
        raise InvalidInputError("the file holds no manifest")
    if len(found) > _MAX_DOCUMENTS:
        raise InvalidInputError(f"the file holds more than {_MAX_DOCUMENTS} manifests; split it")
    return found


def _decoded(file: bytes) -> str:
    text = exact_text(file, "the file")
    if "\0" in text:
        raise InvalidInputError("the file is not UTF-8 text; save it as UTF-8")
    # Files that were joined with `cat` each bring their mark, and DOS ends a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _from_json(text: str) -> list[Any] | None:
    """None if the text is not JSON. JSON is tried first, since YAML refuses its tabs."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_mapping,
        parse_int=Unquoted,
        parse_float=Unquoted,
        parse_constant=Unquoted,
    )
    documents = []
    rest = text.strip()
    while rest:
        try:
            document, position = decoder.raw_decode(rest)
        except json.JSONDecodeError:
            return None
        except RecursionError:
            raise too_deep(_MAX_DEPTH) from None
        documents.append(document)
        rest = rest[position:].lstrip()
        if len(documents) > _MAX_DOCUMENTS:
            break
    _check_json(documents, 0)
    return documents


def _check_json(value: Any, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise too_deep(_MAX_DEPTH)
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeError:
            raise InvalidInputError(f"{value[:60]!a} holds half of a character") from None
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_json(item, depth + 1)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidInputError(f"{key[:60]} is given twice in one object; keep one")
        found[key] = value
    return found


def _from_yaml(text: str) -> list[Any]:
    try:
        # Go's YAML, which kubectl and CPE use, takes the escape \' and libyaml does not. With a
        # slash in place of that backslash, libyaml finds every scalar in the same place.
        masked = text.replace("\\'", "/'")
        check_yaml(masked, depth=_MAX_DEPTH, values=_MAX_VALUES, characters=_MAX_CHARACTERS)
        if masked != text:
            text = _with_plain_apostrophes(text, masked)
        return [_build(node) for node in yaml.compose_all(text, Loader)]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        lines = text.splitlines()
        line = lines[mark.line] if mark and mark.line < len(lines) else ""
        indent = line[: len(line) - len(line.lstrip())]
        cure = "; indent with plain spaces" if indent.strip(" ") else ""
        if mark and "\xa0" in "".join(lines[: mark.line + 1]):
            cure = "; replace its no-break spaces with plain ones"
        place = f"line {mark.line + 1} ({line.strip()[:40]!r}): " if mark else ""
        raise InvalidInputError(f"{place}not valid YAML or JSON: {error.problem}{cure}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InvalidInputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from None


def _with_plain_apostrophes(text: str, masked: str) -> str:
    """Only within double quotes is a backslash an escape."""
    parts, done = [], 0
    for token in yaml.scan(masked, Loader):
        if isinstance(token, yaml.ScalarToken) and token.style == '"':
            start, end = token.start_mark.index, token.end_mark.index
            quoted = _ESCAPE.sub(lambda escape: escape[0].replace("\\'", "'"), text[start:end])
            parts += [text[done:start], quoted]
            done = end
    return "".join([*parts, text[done:]])


def _build(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_build(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _build_mapping(node)
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    return Unquoted(node.value) if kind in ("int", "float", "bool") else node.value


def _build_mapping(node: yaml.MappingNode) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        line, built = f"line {key.start_mark.line + 1}", _build(value)
        if key.tag == f"{_TAG}merge":
            for source in built if isinstance(built, list) else [built]:
                if not isinstance(source, dict):
                    raise InvalidInputError(f"{line}: << takes a mapping, or a list of them")
                merged = source | merged
        elif not isinstance(key, yaml.ScalarNode):
            raise InvalidInputError(f"{line}: a key must be text; quote a value with braces")
        elif key.value in own:
            raise InvalidInputError(
                f"{line}: {key.value[:60]} is given twice; keep one, or put --- between two "
                "manifests"
            )
        else:
            own[key.value] = built
    return merged | own
