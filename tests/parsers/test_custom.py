import json
import subprocess
import sys

import pytest

from trimtab.errors import InvalidInputError
from trimtab_parsers import NoResultError, custom, find_parser

PLUGIN = """
from trimtab_optimizer.parsers import Result

def words(text):
    return Result("words", len(text.split()))

def crashes(text):
    return 1 / 0

def careless(text):
    return 5
"""


def test_a_plain_group_is_the_value():
    assert find_parser(r"regex:score (\d+)")(b"score 7").values == {"value": 7}


def test_a_pattern_that_would_run_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr(custom, "REGEX_SECONDS", 0.5)
    with pytest.raises(NoResultError, match=r"more than 0\.5 s"):
        custom.regex(r"(a+)+$")("a" * 64 + "b")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("regex:(", "not a regular expression"),
        ("regex:(a{99999999999999999999})", "not a regular expression"),
        (r"regex:\d+", "in a group"),
        ("regex:" + "(a)" * 400, "shorten"),
        ("pairs", "pairs:qps"),
        ("jsonl:", "jsonl:qps"),
        ("stress-ng", "did you mean stress"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_name_is_refused_with_its_field(name, message):
    with pytest.raises(InvalidInputError, match=f"^spec.parserKey: .*{message}"):
        find_parser(name, "spec.parserKey")


def test_parsers_from_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "own_parsers.py").write_text(PLUGIN)
    package = tmp_path / "own_parsers-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: own-parsers\nVersion: 1\n")
    entries = [f"{name} = own_parsers:{name}" for name in ("words", "crashes", "careless", "gone")]
    (package / "entry_points.txt").write_text("\n".join(["[trimtab.parsers]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(InvalidInputError, match="did you mean words"):
        find_parser("word")
    assert find_parser("words")("one two".encode("utf-16")).text() == '{"words":2}'
    with pytest.raises(NoResultError, match="ZeroDivisionError"):
        find_parser("crashes")("log")
    with pytest.raises(NoResultError, match="not a Result"):
        find_parser("careless")("log")
    with pytest.raises(InvalidInputError, match="cannot load gone"):
        find_parser("gone")


def trimtab_parse(*arguments, log=""):
    command = [sys.executable, "-m", "trimtab_cli", "parse", *map(str, arguments)]
    return subprocess.run(command, input=log, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_command_prints_json_or_a_table(tmp_path):
    (tmp_path / "log").write_text("qps=12.5 p99=3", encoding="utf-16")
    printed = trimtab_parse("--parser", "pairs:qps", tmp_path / "log", "--json").stdout
    assert json.loads(printed) == {"key": "qps", "value": 12.5, "values": {"qps": 12.5, "p99": 3}}
    table = trimtab_parse("--parser", "time", "-", log="real 1.5\nuser 1\nsys 0").stdout
    assert table.startswith("milliseconds = 1500\n")
    assert "1500 (user=1000 sys=0)" in table


@pytest.mark.parametrize(
    ("parser", "file", "status", "message"),
    [("fio", "-", 1, "no fio report"), ("fi0", "-", 2, "--parser"), ("fio", "/", 2, "FILE")],
)
@pytest.mark.slow
def test_the_command_fails_plainly(parser, file, status, message):
    done = trimtab_parse("--parser", parser, file, "--json", log="hello")
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
