"""Loops of other shapes than the contract's, checked against the probe's own records."""

import subprocess
from functools import cache
from pathlib import Path
from re import findall

import pytest

import trimtab
from tests.frameworks.environment import PYTHON, VARIABLES
from tests.support.stack import Shell

AUTOLOAD = Path(trimtab.__file__).with_name("_autoload")
CASES = [
    pytest.param(file, name, id=f"{file.stem.removesuffix('_cases')}-{name}")
    for file in sorted(Path(__file__).with_name("cases").glob("*_cases.py"))
    for name in findall(r"def case_(\w+)", file.read_text())
]


@cache
def run(file):
    environment = Shell(PYTHONPATH=str(AUTOLOAD), **VARIABLES).environment
    return subprocess.run(
        [PYTHON, file], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(("file", "name"), CASES)
def test_case(file, name):
    done = run(file)
    assert f"passed case_{name}\n" in done.stdout, done.stderr
    assert "is not seen" not in done.stderr
