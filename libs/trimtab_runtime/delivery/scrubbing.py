"""Takes secrets and lines of source out of stored events, such as those of format 1."""

import json
from typing import Any

from trimtab_core.frame_text import frame_without_source, sentence_without_source
from trimtab_core.masking import Masker
from trimtab_core.states import CauseName
from trimtab_runtime.store import Document

# The fields that could hold a command or a parameter's value.
_USERS_TEXT = ("command", "values", "scenarios", "configurations", "scenario_id", "config_id")


def scrubbed_payload(payload: bytes) -> bytes:
    try:
        before = json.loads(payload)
        after = _scrubbed(before)
    except (ValueError, TypeError, RecursionError):
        return Masker().output(payload)
    return payload if after == before else json.dumps(after, separators=(",", ":")).encode()


def with_scrubbed_outbox(stored: Document) -> Document:
    for entry in stored.get("outbox", ()):
        entry["payload"] = scrubbed_payload(entry["payload"])
    return stored


def _scrubbed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    if not isinstance(value, dict):
        return value
    fields = {
        key: Masker().document(item) if key in _USERS_TEXT else _scrubbed(item)
        for key, item in value.items()
    }
    if "parse_result" in fields:
        fields["parse_result"] = Masker().json(fields["parse_result"])
    if fields.get("cause") == CauseName.HANG:
        fields["stack"] = list(map(frame_without_source, fields.get("stack", ())))
        fields["evidence"] = list(map(sentence_without_source, fields.get("evidence", ())))
    return fields
