import asyncio
import threading

import pytest

from tests.support.waiting import PATIENCE_SECONDS, wait_for
from trimtab.errors import OverloadedError
from trimtab_optimizer.compat.suggestion.api import Worker


async def test_a_worker_refuses_a_long_queue_and_hurries_when_its_caller_leaves():
    worker = Worker("test", queue_length=2, seconds=10 * PATIENCE_SECONDS)
    started, hurried = threading.Event(), threading.Event()

    def work(hurry):
        started.set()
        wait_for(hurry)
        hurried.set()

    first = asyncio.create_task(worker.run(work))
    second = asyncio.create_task(worker.run(lambda hurry: hurry()))
    assert await asyncio.to_thread(started.wait, PATIENCE_SECONDS)
    with pytest.raises(OverloadedError):
        await worker.run(work)
    first.cancel()
    assert await second is False
    assert hurried.is_set()
    await worker.close()
