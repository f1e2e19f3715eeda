import json
from pathlib import Path


def test_a_replayed_graph_is_activity_and_a_step_if_it_holds_the_optimizers(run_forked):
    done = run_forked(Path(__file__).with_name("graphed.py"))
    assert json.loads(done.stdout) == {
        "captures": [1, 0],
        "step": [5, 5],
        "forward": [0, 5],
        "forward_in_backward": 0,
    }
