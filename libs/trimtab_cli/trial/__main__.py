"""The supervisor's process. `tune` runs it as each trial's command, and reads what it prints."""

import argparse
import json
import os
import pickle
import signal
import stat
import statistics
import sys
from contextlib import suppress
from pathlib import Path

from trimtab.settings import check_settings
from trimtab_cli.trial.plan import StoppingRule, TrialPlan, TrialResult
from trimtab_cli.trial.supervisor import supervise
from trimtab_core import linux
from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import LOGGED_PREFIX, STEADY_STEPS, STEADY_THROUGHPUT, TRAINING_LOSS

# The loss is the mean of this last share of the steps, since one batch's says little.
_LOSS_SHARE = 0.2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trimtab_cli.trial")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--unguarded", action="store_true")
    # With the pid of `run_trial`'s process, which sends a pickled plan and gets the result.
    parser.add_argument("--piped-from", type=int, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _leave)
    linux.signal_when_parent_ends(signal.SIGTERM)
    if options.piped_from:
        if os.getppid() != options.piped_from:
            return 1
        result = supervise(pickle.load(sys.stdin.buffer), lambda piece: _write(2, piece))
        _write(1, pickle.dumps(result))
        return 0
    values = {name: value for name, _, value in (each.partition("=") for each in options.set)}
    try:
        check_settings(values, "--set")
    except InvalidInputError as error:
        parser.error(str(error))
    if not options.command:
        parser.error("give the command after --")
    rule = StoppingRule(steps=options.steps)
    plan = TrialPlan(
        options.command,
        values,
        rule,
        cache_folder=_experiments_cache(),
        guard_files=not options.unguarded,
    )
    return _print(supervise(plan, lambda piece: _write(1, piece)))


def _leave(number: int, frame: object) -> None:
    """An import or a finaliser may swallow the exit, so it is repeated until the job is ended."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(128 + number))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    sys.exit(128 + number)


def _experiments_cache() -> str:
    """A folder beside those of an experiment's trials, which is deleted with them."""
    if trials_own := os.environ.get("TRIMTAB_TRIAL_DIR"):
        beside = Path(trials_own).parent
        # A trial that is run by hand has its folder in /tmp, where anyone could plant code.
        with suppress(OSError):
            if not beside.stat().st_mode & stat.S_IWOTH:
                (beside / "compiled").mkdir(exist_ok=True)
                return str(beside / "compiled")
    return ""


def _write(descriptor: int, data: bytes) -> None:
    with suppress(BrokenPipeError):
        while data:
            data = data[os.write(descriptor, data) :]


def _print(result: TrialResult) -> int:
    if (found := result.throughput) is None:
        # The experiment quotes this line within a sentence of its own.
        print(f"\ntrimtab: {result.problem.removesuffix('.')}", file=sys.stderr, flush=True)
        return result.exit_code or 1
    metrics = {
        STEADY_THROUGHPUT: found.work_per_second or found.steps_per_second,
        STEADY_STEPS: found.steps_per_second,
    }
    if losses := list(result.losses.values()):
        last = losses[-max(1, round(_LOSS_SHARE * len(losses))) :]
        metrics[TRAINING_LOSS] = statistics.mean(last)
    notes = "".join(f"trimtab: {note}\n" for note in found.notes)
    print(f"\n{notes}{LOGGED_PREFIX}{json.dumps(metrics)}", flush=True)
    return 0


if __name__ == "__main__":
    # Nothing is left to tidy, and Python's own exit would add to every trial.
    os._exit(main())
