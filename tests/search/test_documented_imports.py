"""The imports that the manual shows keep working."""

import pkgutil
import re

from tests.support import ROOT


def test_every_import_in_the_manual_works():
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    shown = set(re.findall(r"^import (trimtab[\w.]*)", manual, re.MULTILINE))
    for module, names in re.findall(r"^from (trimtab[\w.]*) import ([\w, ]+)$", manual, re.M):
        shown |= {f"{module}:{name}" for name in names.split(", ")}
    assert {"trimtab_optimizer:TransferSampler", "trimtab_optimizer.parsers:Result"} <= shown
    for name in shown:
        pkgutil.resolve_name(name)
