from datetime import UTC, datetime

import pytest

from trimtab.errors import LimitExceededError
from trimtab_switch.decisions.changes import Change, initial_state, next_state
from trimtab_switch.switches.fanout import Fanout


def states(count):
    made = [initial_state("a/b", "uid")]
    for _ in range(count):
        made.append(next_state(made[-1], Change("me"), datetime.now(UTC)))
    return made


async def test_a_stalled_subscriber_is_cut_off_and_the_others_miss_nothing():
    fanout = Fanout()
    first, *changes = states(1500)
    with fanout.subscribe(first) as stalled, fanout.subscribe(first) as lively:
        assert (await anext(lively)).state is first
        for state in changes:
            fanout.publish("uid", [state])
            assert (await anext(lively)).state is state
        assert [(await anext(stalled)).state.revision for _ in range(1000)] == list(range(1000))
        with pytest.raises(LimitExceededError):
            await anext(stalled)
    assert fanout.job_uids == []


async def test_changes_that_come_twice_or_are_old_are_sent_once():
    fanout = Fanout()
    made = states(4)
    with fanout.subscribe(made[2]) as subscription:
        fanout.publish("uid", made[1:4])
        fanout.publish("uid", made[3:])
        fanout.end("uid")
        assert [update.state.revision async for update in subscription] == [2, 3, 4]
