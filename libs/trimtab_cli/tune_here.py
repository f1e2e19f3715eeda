"""Runs a member's `trimtab tune` trials here, one at a time, as the optimizer orders them.

An order has only values, and they must be of the search's own space. The command is the one that
was typed here, so nobody else can decide what runs as this user.
"""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from trimtab_cli.attending import attend
from trimtab_cli.output import complain
from trimtab_core.caller import for_trials
from trimtab_core.errors import TrimtabError
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.rpc.discovery import OPTIMIZER, find_token
from trimtab_core.rpc.link import Link
from trimtab_core.terms import switches
from trimtab_core.trials import TRIAL_VARIABLE
from trimtab_experiments.command_line import container_for
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Reason, trial_name
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_search.space import Space

# A longer output loses its middle.
_HEAD_BYTES, _TAIL_BYTES = 2**16, 2**17
_GRACE_SECONDS = 5.0


@contextmanager
def running_trials(experiment: api.Experiment) -> Iterator[None]:
    """For the block, a thread runs the trials if they are the caller's. None outlives it."""
    if not experiment.at_caller:
        yield
        return

    async def serve() -> None:
        with closing(Link(OPTIMIZER, lambda: find_token("admin"))) as optimizer:
            try:
                await attend(optimizer, experiment.name, partial(_perform, experiment))
            except TrimtabError as error:
                complain(f"no more trials can be run here: {error}")

    def work() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(serving)

    with closing(asyncio.new_event_loop()) as loop:
        serving = loop.create_task(serve())
        thread = threading.Thread(target=work, name="trials")
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(serving.cancel)
            thread.join()


async def _perform(experiment: api.Experiment, order: api.RunOrder) -> api.RunOutcome:
    spec = spec_of(experiment)
    assert spec.command is not None
    space = Space(spec.parameters)
    is_baseline = order.values == spec.baseline
    if order.values.keys() != space.dimensions.keys() or not (
        is_baseline or space.holds(order.values)
    ):
        return api.RunOutcome(Reason.START_ERROR, "its values are not of this search's parameters")
    container = container_for(spec.command, order.values, switches(spec.parameters))
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder, tempfile.TemporaryFile() as log:
        environment = {
            "PYTHONUNBUFFERED": "1",
            **for_trials(os.environ),
            **dict(container.variables),
        }
        environment |= {
            TRIAL_VARIABLE: trial_name(experiment, order.trial),
            "TRIMTAB_TRIAL_DIR": folder,
            "TRIMTAB_PORT": str(_free_port()),
            "TRIMTAB_DISABLED": "1",
        }
        try:
            outcome = await _run(list(container.command), environment, log.fileno())
        except OSError as error:
            return api.RunOutcome(Reason.START_ERROR, f"it could not be started: {error.strerror}")
        masker = Masker(secrets_in(container.command, os.environ))
        outcome.output = masker.output(_ends_of(log.fileno()))
        return outcome


async def _run(words: list[str], environment: dict[str, str], log: int) -> api.RunOutcome:
    began = time.monotonic()
    process = subprocess.Popen(  # noqa: ASYNC220 (asyncio's own would not give its usage.)
        words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    waiting = asyncio.ensure_future(asyncio.to_thread(os.wait4, process.pid, 0))
    try:
        await asyncio.wait([waiting])
        seconds = time.monotonic() - began
    finally:
        # A measured trial's supervisor needs a moment to end its job. Stragglers get none.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            await asyncio.wait([waiting], timeout=_GRACE_SECONDS)
        _, status, usage = await waiting
        process.returncode = code = os.waitstatus_to_exitcode(status)
    outcome = api.RunOutcome(seconds=seconds, cpu_seconds=usage.ru_utime + usage.ru_stime)
    outcome.memory_peak_bytes = usage.ru_maxrss * 1024
    if code:
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
        outcome.reason, outcome.message = Reason.ERROR, f"the command {how}"
    return outcome


def _ends_of(log: int) -> bytes:
    size = os.fstat(log).st_size
    if size <= _HEAD_BYTES + _TAIL_BYTES:
        return os.pread(log, size, 0)
    head = os.pread(log, _HEAD_BYTES, 0).rpartition(b"\n")[0]
    tail = os.pread(log, _TAIL_BYTES, size - _TAIL_BYTES).partition(b"\n")[2]
    return head + b"\n[the middle of the output is left out]\n" + tail


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
