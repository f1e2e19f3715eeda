"""Node profiles on a running service, whose tuner writes them to a file."""

import sys
from pathlib import Path

from tests.manifests.cpe.manifests import benchmark
from tests.optimizer.benchmarks.servers import own_optimizer


def test_profiles_are_applied_around_each_run_by_the_services_tuner(stack, name, tmp_path):
    (tmp_path / "space").mkdir()
    (tmp_path / "space/sysctl.int").write_text("a=2,8")
    script = (
        f"cd {tmp_path}; a=`sed -n 's/^a=//p' profile || echo 0`; echo $a >> runs; echo score=$a"
    )
    values = ["default", "named", "missing", "auto-tuned"]
    nodes = {"location": ".template.spec.nodeSelector", "values": values}
    service = sys.executable, Path(__file__).with_name("tuning_service.py")
    settings = {"NODES": str(tmp_path), "TRIMTAB_SEARCH_SPACE_DIR": str(tmp_path / "space")}
    with own_optimizer(stack, service, **settings) as (client, _):
        file = benchmark(name, script, iteration={"nodeSelection": nodes})
        (ended,) = client.apply(file, wait=True)
        assert client.reparse(name).parsed == 3
        status = client.resource(name)["status"]
    assert ended.trials[2].reason == "ProfileNotApplied"
    runs = (tmp_path / "runs").read_text().split()
    assert (runs[:2], sorted(runs[2:-1]), runs[-1]) == (["0", "1"], [*"2345678"], "8")
    assert [len(each["repetitions"]) for each in status["results"]] == [1, 1, 1]
    (best,) = status["bestResults"]
    assert (best["configurations"]["profile"], best["performanceValue"]) == (values[-1], "8.000000")
    assert "[samples]\n7\n" in best["configurations"]["auto-tuned"]
    assert best["configurations"]["auto-tuned"].endswith("[sysctl]\na=8\n")
    assert not (tmp_path / "profile").exists()
