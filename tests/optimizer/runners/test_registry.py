"""A runner is one file and one registration."""

import sys
from pathlib import Path

import pytest

from tests.optimizer.benchmarks.servers import own_optimizer
from tests.optimizer.engine.scripts import grid
from trimtab.errors import InvalidInputError
from trimtab_optimizer.runners.registry import all_settings
from trimtab_runtime.settings import load_settings


def test_a_runner_that_is_registered_gets_its_flags_and_runs_the_trials(stack):
    program = Path(__file__).with_name("arithmetic_runner.py")
    command = sys.executable, program, "--runner=arithmetic", "--factor=7"
    with own_optimizer(stack, command) as (client, _):
        experiment = grid(client, ["no-such-program", "{x}"], 3)
    assert [trial.metrics["y"] for trial in experiment.trials] == [7, 14, 21]


def test_a_runner_that_is_not_registered_is_refused_with_those_that_are():
    with pytest.raises(InvalidInputError, match=r"TRIMTAB_RUNNER: .*'local', 'docker' or 'kub"):
        load_settings(all_settings(), "optimizer-service", ["--runner=slurm"])
