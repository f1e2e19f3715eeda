"""Findings from the files that torch.profiler really writes."""

from pathlib import Path

from trimtab_analysis import analyse, read_trace


def test_the_rank_that_the_others_wait_for_is_named_with_its_cause(run_forked, tmp_path):
    run_forked(Path(__file__).with_name("profiled.py"), tmp_path, ranks=2)
    for cause in ("slow_rank", "data_loader"):
        found = analyse(read_trace([tmp_path / cause]))
        assert (found.findings[0].cause, found.findings[0].ranks) == (cause, [1])
        victim, culprit = found.splits
        assert victim.waiting > max(victim.compute, culprit.waiting)
