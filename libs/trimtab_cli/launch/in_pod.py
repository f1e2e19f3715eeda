"""The launcher as an annotated pod starts it. Nobody typed this, so no mistake may stop the job."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from trimtab_cli.launch.checkout import find_commit
from trimtab_cli.launch.launcher import launch
from trimtab_cli.launch.spec import Launch, OnHang
from trimtab_cli.notices import tell
from trimtab_core import identity
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name, split_labels
from trimtab_core.switches import NO, is_disabled


def main(command: list[str]) -> NoReturn:
    _restore_environment()
    if is_disabled():
        _run_alone(command)
    try:
        # Both raise this only before the command has started.
        ending = launch(_spec(command))
    except InvalidInputError as error:
        tell(f"{error}. The command runs without the launcher.")
        _run_alone(command)
    os._exit(ending.exit_code)


def _restore_environment() -> None:
    """Undoes what the script `run` and this Python's start have changed."""
    given = Path("/proc/self/environ").read_bytes().split(b"\0")
    locale = [each for each in given if each.startswith(b"LC_CTYPE=")]
    os.environb.pop(b"LC_CTYPE", None)
    for each in locale:
        os.environb[b"LC_CTYPE"] = each.partition(b"=")[2]
    if (preloaded := os.environ.pop("TRIMTAB_SAVED_LD_PRELOAD", None)) is not None:
        os.environ["LD_PRELOAD"] = preloaded


def _spec(command: list[str]) -> Launch:
    get = os.environ.get
    # The pod's token is good only in its own namespace, whatever name the pod asks for.
    namespace, _, name = get("TRIMTAB_POD_JOB", "").partition("/")
    name = get(identity.JOB_VARIABLE, "").rpartition("/")[2] or name
    return Launch(
        job=full_name(f"{namespace}/{name}", identity.JOB_VARIABLE),
        command=command,
        labels=split_labels(get(identity.LABELS_VARIABLE, ""), identity.LABELS_VARIABLE),
        probe=get("TRIMTAB_PROBE", "true").lower() not in NO,
        verdict=get("TRIMTAB_VERDICT", "true").lower() not in NO,
        on_hang=OnHang.KILL if get("TRIMTAB_ON_HANG") == OnHang.KILL else OnHang.REPORT,
        commit=find_commit(command),
    )


def _run_alone(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set these to be ignored.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
