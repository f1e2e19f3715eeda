"""Store a small backup in today's formats, which every later version must open.

Run `python -m tools.store_sample_backup` for each release, and never change an earlier one's files.
"""

import json
import os
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support import sample_home
from tests.support.stack import Stack

FOLDER = Path(__file__).resolve().parent.parent / "tests/cli/backup/stored"


def main() -> None:
    archive = FOLDER / f"{version('trimtab')}.zip"
    if archive.exists():
        sys.exit(f"{archive} exists; delete it first, if that version was never released")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory(prefix="trimtab-sample-", dir="/tmp") as home:
        with Stack(home, TRIMTAB_AUTO_TRACE="on", PATH=path) as stack:
            sample_home.fill(stack)
            facts = sample_home.facts(stack)
        # The next start makes new ones.
        shutil.rmtree(stack.home / "secrets")
        print(stack.cli("backup", archive).stdout.splitlines()[0])
    archive.chmod(0o644)
    archive.with_suffix(".json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
