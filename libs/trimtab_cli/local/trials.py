"""Ends the local trials that wait for another optimizer, since none is to come."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from trimtab_core.home import Home
from trimtab_core.running_trials import RUNNING_TRIALS, SOCKET_SUFFIX, connected

# From the shim's protocol. A shim hangs up when nothing of its command is left, or at once
# if an optimizer that we did not start is attached.
_GIVE_UP_IF_ALONE = b"o"
_PATIENCE_SECONDS = 10.0


def end_orphaned_trials(home: Home) -> bool:
    """Returns whether any shim was listening."""
    trials = Path(os.environ.get("TRIMTAB_TRIALS_DIR") or home.root / "trials")
    with ExitStack() as cleanup:
        told = []
        for path in (trials / RUNNING_TRIALS).glob(f"*/*{SOCKET_SUFFIX}"):
            with suppress(OSError):
                shim = cleanup.enter_context(connected(path))
                shim.settimeout(_PATIENCE_SECONDS)
                shim.send(_GIVE_UP_IF_ALONE)
                told.append(shim)
        for shim in told:
            with suppress(OSError):
                shim.recv(1)
    return bool(told)
