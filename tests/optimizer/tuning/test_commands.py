import os
import re
import shlex
import subprocess

import pytest

from trimtab.errors import InvalidInputError
from trimtab_core.terms import parse_parameter
from trimtab_experiments.command_line import container_for
from trimtab_optimizer.tuning.decisions.commands import check_command, shell_line
from trimtab_protos.trimtab.optimizer.v1 import Command, ExperimentSpec, Measurement, Trial


def test_only_the_parameters_braces_are_replaced():
    command = Command(["--a={a}{b}", "{'k': {a}} {other} {} ${a} {{b}}"])
    container = container_for(command, {"a": "{b}", "b": r"\1 %s"})
    assert container.command == [r"--a={b}\1 %s", r"{'k': {b}} {other} {} ${a} {\1 %s}"]
    assert container.variables == [("a", "{b}")]


def test_the_line_that_reproduces_a_trial_has_its_folder_cores_and_variables(tmp_path):
    (folder := tmp_path / "a b's").mkdir()
    script = (
        'echo "$PWD|$0|$THREADS|$CUDA_VISIBLE_DEVICES|$TRIMTAB_PORT"; '
        'nproc; rmdir "$TRIMTAB_TRIAL_DIR"'
    )
    run = Measurement(cores=[min(os.sched_getaffinity(0))], gpus=["3"], port=4000)
    trial = Trial(values={"a": "x; y", "THREADS": "$4"}, runs=[run])
    line = shell_line(Command(["sh", "-c", script, "{a}"], cpu="1", gpus="1"), trial, str(folder))
    shown = subprocess.check_output(line, shell=True, text=True, env={"PATH": os.environ["PATH"]})
    assert shown == f"{folder}|x; y|$4|3|4000\n1\n"


def check(line):
    parameters = [parse_parameter(name, "1,2") for name in ("threads", "BATCH_SIZE")]
    return check_command(ExperimentSpec(parameters, command=Command(shlex.split(line))))


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        *(
            (f"run {both} {wrong}", "write {threads}")
            for both in ("", "{threads}")
            for wrong in (
                *("{thread}", "--threads={Threads}", "'{ threads }'", "{ threads }", "{{threads}}"),
                *("'{{ .threads }}'", "out-{threads:02d}.txt", "'echo thread={thread} y=1'"),
                *("""'{"thread": {thread}}'""", "'t = {thraeds}; print(t)'"),
            )
        ),
        ("run {threads} {batch-size}", "write {BATCH_SIZE}"),
        ("run {threads} out/{batch}/", "write {BATCH_SIZE}"),
        ("run {threads} {lr}", "add --param lr="),
        ("run {threads} --lr={lr}", "add --param lr="),
        ("run {threads} -b{bs}", "add --param bs="),
        ("run {threads} optim.lr={lr}", "add --param lr="),
        ("sh -c 'run {threads} --lr {lr}; true'", "add --param lr="),
    ],
)
def test_an_unknown_placeholder_is_refused_with_its_cure(line, cure):
    with pytest.raises(InvalidInputError, match=re.escape(cure)):
        check(line)


@pytest.mark.parametrize(
    "line",
    [
        """run '{"a": {"threads": {threads}}, "b": {}}' '{threads: {threads}}'""",
        "awk -v t={threads} '{print}' '{ print $1 }' 'BEGIN { n = {threads} }'",
        "jq --arg t {threads} '{name}'",
        "sh -c 'for thread in {a..c} {1..{threads}}; do { echo ${thread} {a,b}; }; done'",
        "sh -c 'ls | xargs -I {f} run --in {f} {threads} ${THREADS} ${threads:-1}'",
        "xargs -I {file} run {file} {threads}",
        """python -c 'for thread in range({threads}): print(f"n={thread} {rate:.2f} {0} {}")'""",
        """python -c 'threads={threads}; print(f"{threads:02d}", "{x}".format(x=1))'""",
        """python -c 'print(sys.argv[1].format(value={threads}))' y={value}""",
        "run {threads} --out ckpt-{epoch}.pt --log-format '{thread}: {message}' --fmt={loss}",
        "curl -w %{time_total} localhost/{threads}",
    ],
)
def test_braces_that_are_the_commands_own_pass(line):
    assert "BATCH_SIZE is passed as an environment variable" in check(line)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (Command([]), "command: it is empty"),
        (Command(["run", "{bacth}"]), "has no {batch}, but it has {bacth}"),
        (Command(["run", "{batch}"], cpu="{Batch}"), "write {batch}"),
        (Command(["run"], memory="{batch}"), "memory: '1' means 1 bytes"),
        (Command(["run", "{batch}"], gpus="half"), "gpus: 'half'"),
    ],
)
def test_a_bad_command_is_refused(command, cause):
    spec = ExperimentSpec([parse_parameter("batch", "1,2")], command=command)
    with pytest.raises(InvalidInputError, match=cause):
        check_command(spec)
