"""Runs a trial in a process of its own, which ends the job even if its caller is killed."""

import asyncio
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress

from trimtab.settings import check_settings
from trimtab_cli.trial.plan import TrialPlan, TrialResult
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.trials import SUPERVISOR_MODULE


async def run_trial(
    plan: TrialPlan, on_output: Callable[[bytes], object] | None = None
) -> TrialResult:
    """Runs in this process's directory and environment. Cancelling it ends the whole job."""
    if not plan.command or not plan.command[0]:
        raise InvalidInputError("command: it is empty; give it after --")
    check_settings(plan.settings, "settings")
    pipe = asyncio.subprocess.PIPE
    # It has a session of its own, so that Ctrl-C never reaches a job that would save on it.
    supervisor = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", SUPERVISOR_MODULE, "--piped-from", str(os.getpid())),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    )
    assert supervisor.stdin and supervisor.stdout and supervisor.stderr  # noqa: PT018
    answer, last = asyncio.ensure_future(supervisor.stdout.read()), b""
    try:
        supervisor.stdin.write(pickle.dumps(plan))
        supervisor.stdin.close()
        while piece := await supervisor.stderr.read(2**16):
            last = (last + piece)[-500:]
            if on_output is not None:
                on_output(piece)
        if await supervisor.wait():
            raise UnavailableError(
                f"a trial's supervisor ended with status {supervisor.returncode}: "
                + last.decode(errors="replace")
            )
        result: TrialResult = pickle.loads(await answer)
        return result
    finally:
        if supervisor.returncode is None:
            with suppress(ProcessLookupError):
                supervisor.terminate()
            await supervisor.stderr.read()
            await supervisor.wait()
        await answer
