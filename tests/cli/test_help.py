"""What every command owes a new user: an example, completion, and a plain word on a mistake."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from tests.support.stack import TRIMTAB
from tests.support.waiting import PATIENCE_SECONDS
from trimtab_cli import completion
from trimtab_cli.__main__ import main, make_app
from trimtab_core.names import closest_name

ROOT = typer.main.get_command(make_app())


def every_command(command=ROOT, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from every_command(child, (*path, name))


COMMANDS = dict(every_command())


@pytest.fixture
def typed(monkeypatch, capsys, tmp_path):
    """Runs a command line that must not need the services, and gives its status and output."""

    def run(*words):
        monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
        monkeypatch.setattr("sys.argv", ["trimtab", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not (tmp_path / "home").exists()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def parse(words):
    """The path of the command that these words call. Raises if it would refuse them."""
    path = ()
    while (*path, *words[:1]) in COMMANDS and words:
        path, words = (*path, words[0]), words[1:]
    COMMANDS[path].make_context("trimtab", list(words))
    return path


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_explains_each_parameter_and_has_an_example_that_parses(typed, path):
    status, page = typed(*path, "--help")
    assert status == 0
    for parameter in COMMANDS[path].params:
        assert parameter.hidden or (parameter.help or "").split()[0] in page, parameter.name
    examples = page.partition("\nExample")[2].splitlines()[1:]
    assert examples
    for example in examples:
        words = shlex.split(re.search(r"\btrimtab ([^)]*)", example)[1])
        assert parse(words)[: len(path)] == path


def test_each_command_is_set_up_without_those_of_other_modules():
    for name in ROOT.commands:
        assert name in (alone := typer.main.get_command(make_app(name)).commands)
        assert len(alone) < len(ROOT.commands)


def test_help_is_also_a_command(typed):
    assert typed("help", "trace", "on") == typed("trace", "on", "-h")
    assert typed("help") == typed("--help")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("diagnoes team/train", "did you mean `trimtab diagnose`?"),
        ("ls", "did you mean `trimtab jobs`?"),
        ("xyzzy", "`trimtab --help` lists them"),
        ("trace of team/train", "did you mean `trimtab trace off`?"),
        ("trace team/train", "takes one of on, off, show"),
        ("jobs --jsno", "--json"),
        ("get expriment", "did you mean experiment?"),
        ("get team/train", "the kind comes before the name"),
        ("delete jbo team/train", "did you mean job?"),
        ("diagnose", "name one job, or give a trace with --file"),
        ("export team/tune -o /no/such/folder/trials.csv", "in a folder that exists"),
    ],
)
def test_a_mistake_gets_a_hint_and_starts_nothing(typed, line, hint):
    status, output = typed(*line.split())
    assert (status, hint in output) == (2, True), output


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("team/qaud", "team/quad"),
        ("default/quad", "team/quad"),
        ("lab/trian", "lab/train"),
        ("team/trian", "team/train"),
        ("team/eval", None),
    ],
)
def test_the_closest_name(name, meant):
    assert closest_name(name, ["team/train", "team/quad", "lab/train"]) == meant


def test_help_loads_no_service_and_no_generated_code():
    command = [sys.executable, "-X", "importtime", "-m", "trimtab_cli", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "trimtab_cli.output" in imports
    for heavy in ("trimtab_protos", "trimtab_runtime", "trimtab_optimizer", "grpclib", "numpy"):
        assert heavy not in imports


def offered(line, environment):
    words = {"COMP_WORDS": f"trimtab {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    environment = {**environment, **words, "_TRIMTAB_COMPLETE": "complete_bash"}
    done = subprocess.run([TRIMTAB], env=environment, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout.split()


def test_completion_offers_commands_and_kinds_and_starts_nothing(tmp_path):
    environment = {**os.environ, "TRIMTAB_HOME": str(tmp_path / "home")}
    assert offered("diag", environment) == ["diagnose"]
    assert offered("get tr", environment) == ["trial"]
    assert offered("advise te", environment) == []
    assert not (tmp_path / "home").exists()


def test_completion_offers_the_names_that_need_no_quotes(stack, job, monkeypatch):
    stack.cli("run", "--name", f"{job} and $more", "--", "true")
    monkeypatch.setenv("TRIMTAB_HOME", str(stack.home))
    # The limit is for someone who waits at a shell, and a busy machine can pass it.
    monkeypatch.setattr(completion, "_SECONDS", PATIENCE_SECONDS)

    def names(words):
        line = f"trimtab {words} {job[:-2]}"
        variables = {"COMP_WORDS": line, "COMP_CWORD": "3", "_TRIMTAB_COMPLETE": "complete_bash"}
        return CliRunner().invoke(make_app(), env=variables, prog_name="trimtab").output.split()

    assert names("trace on") == names("delete job") == [job]
    assert names("delete experiment") == []
