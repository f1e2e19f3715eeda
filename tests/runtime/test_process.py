"""How a process ends."""

import sys

from tests.support.stack import Shell
from tests.support.waiting import PATIENCE_SECONDS

# The NATS client's task for reconnecting is like this one if it is cancelled as a try is refused.
LEAVES_A_STUBBORN_TASK = """
import asyncio
from contextlib import suppress

from trimtab_runtime.process import run_process
from trimtab_runtime.settings import ProcessSettings

async def stubborn():
    print("serving", flush=True)
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(3600)
    await asyncio.sleep(3600)

async def serve(settings, stop):
    task = asyncio.create_task(stubborn())
    await stop.wait()

run_process("test", ProcessSettings, serve)
"""


def test_sigterm_ends_a_process_whose_library_swallows_a_cancellation(tmp_path):
    shell = Shell(TRIMTAB_HOME=str(tmp_path))
    with shell.spawn(sys.executable, "-c", LEAVES_A_STUBBORN_TASK, "--http-port=1") as process:
        assert process.stdout.readline() == "serving\n"
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0
