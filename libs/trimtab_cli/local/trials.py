"""Ends the local trials that wait for another optimizer, since none is to come."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from trimtab_core.home import Home
from trimtab_core.running_trials import KEEPER_SUFFIX, RUNNING_TRIALS, connected

# What a trial's keeper understands. It hangs up when nothing of its command is left, or at once
# if an optimizer that we did not start is attached.
_GIVE_UP_IF_ALONE = b"o"
_PATIENCE_SECONDS = 10.0


def end_orphaned_trials(home: Home) -> bool:
    """Whether there were any keepers."""
    trials = Path(os.environ.get("TRIMTAB_TRIALS_DIR") or home.root / "trials")
    with ExitStack() as cleanup:
        told = []
        for place in (trials / RUNNING_TRIALS).glob(f"*/*{KEEPER_SUFFIX}"):
            with suppress(OSError):
                keeper = cleanup.enter_context(connected(place))
                keeper.settimeout(_PATIENCE_SECONDS)
                keeper.send(_GIVE_UP_IF_ALONE)
                told.append(keeper)
        for keeper in told:
            with suppress(OSError):
                keeper.recv(1)
    return bool(told)
