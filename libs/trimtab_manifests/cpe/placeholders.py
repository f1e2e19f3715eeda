"""Finds placeholders in `benchmarkSpec` that no item fills. Go would run the job all the same."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence

from trimtab_manifests.cpe.matrix import SPEC_FIELD, Matrix
from trimtab_manifests.gotemplate import Template

_IN_BRACES = re.compile(r"(?<![{$])\{ ?\.?(\w[\w./-]{0,99}) ?\}")
_ACTION = re.compile(r"\{\{-? ?(?:index )?\.(\w{1,100})")


def unfilled_placeholder(matrix: Matrix, asked: set[str]) -> str:
    """The problem with its cure, or nothing. `asked` has each name that a rendering looked up."""
    names = [item.name for item in matrix.items]
    if not isinstance(matrix.source, Template):
        # A plain spec may hold another tool's template, as {{.Id}}, so only a near miss counts.
        mentioned = dict.fromkeys(_ACTION.findall(json.dumps(dict(matrix.source))))
        return next((_no_such_item(name, names) for name in mentioned if _closest(name, names)), "")
    if unknown := sorted(asked.difference(names)):
        return _no_such_item(unknown[0], names)
    for name in _IN_BRACES.findall(matrix.source.source):
        if name in names and name not in asked:
            return f"{SPEC_FIELD}: {{{name}}} is left as it is; write {_action(name)}"
    return ""


def _no_such_item(name: str, names: Sequence[str]) -> str:
    close = _closest(name, names)
    cure = f"did you mean {_action(close)}?" if close else "list it under spec.iterationSpec"
    return f"{SPEC_FIELD}: no item is named {name[:100]!r}; {cure}"


def _closest(name: str, names: Iterable[str]) -> str:
    known = {each.lower(): each for each in names}
    close = difflib.get_close_matches(name[:100].lower(), known, 1, 0.75)
    return known[close[0]] if close else ""


def _action(name: str) -> str:
    return f"{{{{ .{name} }}}}" if name.isidentifier() else f'{{{{ index . "{name}" }}}}'
