import pytest

from trimtab._shared.terms import parse_parameter
from trimtab.errors import InvalidInputError
from trimtab_optimizer.experiments.commands import check_command, container_for, shell_line
from trimtab_protos.trimtab.optimizer.v1 import Command, ExperimentSpec


def test_only_the_parameters_braces_are_replaced():
    command = Command(["--a={a}{b}", "{'k': {a}} {other} {} ${a} {{b}}"])
    container = container_for(command, {"a": "{b}", "b": r"\1 %s"})
    assert container.command == [r"--a={b}\1 %s", r"{'k': {b}} {other} {} ${a} {\1 %s}"]
    assert container.variables == [("a", "{b}")]


def test_the_line_that_reproduces_a_trial_is_safe_in_a_shell():
    line = shell_line(Command(["run", "{a}"]), {"a": "x; y", "THREADS": "$4"})
    assert line == "THREADS='$4' run 'x; y'"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (Command([]), "command: it is empty"),
        (Command(["run", "{bacth}"]), "has no {batch}, but it has {bacth}"),
        (Command(["run"], memory="{batch}"), "memory: '1' means 1 bytes"),
        (Command(["run", "{batch}"], gpus="half"), "gpus: 'half'"),
    ],
)
def test_a_bad_command_is_refused(command, cause):
    spec = ExperimentSpec([parse_parameter("batch", "1,2")], command=command)
    with pytest.raises(InvalidInputError, match=cause):
        check_command(spec)
