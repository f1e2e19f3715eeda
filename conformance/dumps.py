"""Flight Recorder dumps of hangs whose faults were injected: exactly those ranks are named.

Each case is also tried as JSON under other names, and with the culprits' dumps taken away.
"""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from conformance import Case
from tests.support.stack import TRIMTAB
from trimtab_analysis.dumps.pickles import load_plain

# Puts one rank's dump into a folder, given the case's expected answer.
Copy = Callable[[Path, int, Path, dict[str, Any]], object]


def cases(folder: Path) -> Iterator[Case]:
    answers = folder / "hang-dumps" / "expected.json"
    for name, expected in (
        json.loads(answers.read_bytes())["dumps"].items() if answers.exists() else ()
    ):
        dumps = answers.with_name(name)
        yield Case(name, partial(_check, dumps, expected))
        yield Case(f"{name} as JSON", partial(_check_copy, dumps, expected, _as_json))
        yield Case(f"{name} less its culprits", partial(_check_copy, dumps, expected, _if_victim))


def _check(dumps: Path, expected: dict[str, Any]) -> None:
    command = [str(TRIMTAB), "diagnose", "--json", "--file", str(dumps)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise AssertionError(done.stderr.strip())
    findings = json.loads(done.stdout)["findings"]
    found = [(each["cause"], each["ranks"]) for each in findings]
    if found != [(expected["cause"], expected["culprit_ranks"])]:
        raise AssertionError(f"expected ranks {expected['culprit_ranks']}, found {found}")
    if f"group {expected['group']['name']} " not in findings[0]["evidence"][0]:
        raise AssertionError(f"expected {expected['group']}, found {findings[0]['evidence']}")


def _check_copy(dumps: Path, expected: dict[str, Any], copy: Copy) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for file in dumps.iterdir():
            copy(file, int(file.name.rpartition("_")[2]), Path(scratch), expected)
        _check(Path(scratch), expected)


def _as_json(file: Path, rank: int, folder: Path, expected: dict[str, Any]) -> None:
    data = file.read_bytes()
    (folder / f"trace_{rank}.json").write_text(json.dumps(load_plain(data, len(data))))


def _if_victim(file: Path, rank: int, folder: Path, expected: dict[str, Any]) -> None:
    if rank not in expected["culprit_ranks"]:
        shutil.copyfile(file, folder / file.name)
