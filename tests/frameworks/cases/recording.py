"""Runs cases in the frameworks' Python, and prints the name of each that passes.

Importing a framework takes seconds, so each case runs in a fork, which has a probe of its own.
"""

import os
import sys
import tempfile
import traceback

from trimtab._lifecycle import current_probe


def numbers():
    return [step[0] for step in current_probe().recorder.steps]


def work():
    return [step[3] for step in current_probe().recorder.steps]


def phases():
    """Each path of blocks that has had time."""
    account = current_probe().recorder.account
    return {path for part in (*account.closed, account.so_far()) for path in part.spent_ns}


def has_phase(name):
    return any(name in path.split("/") for path in phases())


def open_blocks():
    return current_probe().recorder.account.phase.names


def modes():
    return {mode["name"]: mode["last_step"] for mode in current_probe().modes.all()}


def forget():
    """As if the process were a new one that has made no step."""
    recorder = current_probe().recorder
    recorder.steps.clear()
    recorder.step_number = 1


def run_cases(namespace):
    for name, case in list(namespace.items()):
        if not name.startswith("case_"):
            continue
        sys.stdout.flush()
        if child := os.fork():
            print("failed" if os.waitpid(child, 0)[1] else "passed", name)
            continue
        status = 1
        try:
            # It stays out of any run, and so keeps its records.
            current_probe().recorder.on_first_step = lambda: None
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                case()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
