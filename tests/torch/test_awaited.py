import json
from pathlib import Path


def test_on_a_device_an_asynchronous_collective_is_timed_by_its_wait_and_counted_once(run_forked):
    done = run_forked(Path(__file__).with_name("awaited.py"))
    spans = [{}, {"all_reduce": 1}, {"all_reduce": 1, "reduce": 1}]
    assert json.loads(done.stdout) == {"spans": spans, "collectives": 3}
    assert not done.stderr
