import json

import pytest

from tests.support.stack import Stack


@pytest.mark.server
@pytest.mark.timeout(900)
def test_the_demo_shows_every_step_and_its_results_outlive_a_restart(tmp_path):
    with Stack(tmp_path) as own:
        demo = own.cli("demo", "--json")
        result = json.loads(demo.stdout)
        for shown in ("Applied by ranks 0-1", "Best: batch=", "experiment.finished", "try next"):
            assert shown in demo.stderr
        findings = result["diagnosis"]["findings"]
        # On a busy machine, the workers really do wait for a core.
        slow = next(each for each in findings if each["cause"] != "host_contention")
        assert (slow["ranks"], slow["where"][0]["function"]) == ([1], "largest_weight")
        assert f"trimtab: largest_weight (train.py:{slow['where'][0]['line']})" in demo.stderr
        assert "job.degraded" in demo.stderr
        progress = result["job"]["run"]["progress"]
        assert (result["job"]["state"], progress["ranks"]) == ("succeeded", 2)
        assert min(progress["steps"], progress["spans"], result["advice"]["memory_bytes"]) > 0

        assert "gc_freeze" in [each["setting"] for each in result["speedup"]["changes"]]
        assert result["speedup"]["interval"][0] > 1

        def stored():
            with own.client() as client:
                experiment = client.experiment(result["experiment"])
                memory = client.advise("demo/spirals").memory_bytes
                return client.jobs(), memory, experiment.best, experiment.trials

        before = stored()
        assert before[2].metrics["accuracy"] >= 0.9
        own.down()
        own.up()
        assert stored() == before
