"""A rank's own keeping of limits, on a controlled clock."""

from datetime import UTC, datetime, timedelta

import pytest

from trimtab.probe.capture import Capturer
from trimtab.probe.control import Control
from trimtab.probe.heartbeat import Heartbeat
from trimtab.probe.recorder import Recorder, Step
from trimtab.uplink.follower import orders_for
from trimtab_protos.trimtab.switch.v1 import Switch, SwitchState, WatchReply

SERVICE_TIME = datetime(2001, 1, 1, tzinfo=UTC)


class Rank:
    def __init__(self, auto_trace=False):
        self.now = 0.0
        self.recorder = Recorder()
        self.heartbeat = Heartbeat(self.recorder, auto_trace, lambda: None)
        self.control = Control(
            self.recorder, Capturer(print), self.heartbeat, lambda: None, lambda: self.now
        )

    def told(self, revision=1, **limits):
        state = SwitchState(revision=revision, switches=[Switch("Step", True, **limits)])
        state.switches[0].revision = revision
        self.control.follow_service(*orders_for(WatchReply(state, SERVICE_TIME), "run", 0))

    def traced_of(self, steps):
        self.recorder.spans.clear()
        for _ in range(steps):
            self.now += 1
            self.control.refresh()
            with Step(self.recorder, None):
                pass
        return len(self.recorder.spans)


@pytest.fixture
def rank():
    return Rank()


def test_an_expiry_goes_by_the_time_left_and_not_by_our_clock(rank):
    rank.told(expires_at=SERVICE_TIME + timedelta(seconds=4.5))
    assert rank.traced_of(10) == 4


def test_steps_are_counted_from_the_next_whole_step(rank):
    with Step(rank.recorder, None):
        rank.told(steps=3)
        assert not rank.recorder.step_on
    assert rank.traced_of(10) == 3
    assert rank.control.progress() == (1, ["Step"])
    assert rank.recorder.at_boundary is None


def test_a_reconnection_does_not_restart_the_count_and_a_new_order_does(rank):
    rank.told(steps=3)
    assert rank.traced_of(2) == 2
    rank.told(steps=3)
    assert rank.traced_of(5) == 1
    rank.told(revision=2, steps=3)
    assert rank.traced_of(5) == 3


def test_a_stale_file_does_not_undo_an_expiry_and_an_edited_one_does(rank):
    rank.told(expires_at=SERVICE_TIME + timedelta(seconds=0.5))
    rank.control.follow_file({"Step": True}, changed=frozenset())
    assert rank.traced_of(2) == 0
    rank.control.follow_file({"Step": True}, changed=frozenset({"Step"}))
    assert rank.traced_of(2) == 2


def test_the_opening_trace_ends_by_itself_and_names_only_whole_steps():
    rank = Rank(auto_trace=True)
    assert (rank.traced_of(10), rank.traced_of(30)) == (0, 12)
    traced = rank.heartbeat.traced_steps()
    assert (traced.first, traced.last, traced.finished) == (11, 22, True)
    assert rank.recorder.at_boundary is None


def test_step_numbers_that_begin_again_each_epoch_go_on_rising(rank):
    for number in (0, 1, 2, 0, 1, 50):
        with Step(rank.recorder, number):
            pass
    assert [number for number, *_ in rank.recorder.steps] == [0, 1, 2, 3, 4, 50]
