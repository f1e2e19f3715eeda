"""Which speedup holds for a later run."""

from dataclasses import replace

import pytest

from trimtab_experiments.states import Reason
from trimtab_optimizer.speedup.decisions.reuse import proved_for
from trimtab_protos.trimtab.collector.v1 import Place
from trimtab_protos.trimtab.optimizer import v1 as api

COMMAND = ["python", "train.py", "--data", "/private/set"]
HERE = api.Site("/private/project", "digest", "Fast CPU", 8, ["A GPU"])


def speedup(name, workers="4", reason=Reason.SPEEDUP_PROVED, site=HERE):
    change = api.Change("num_workers", "0", workers, Place(file="/private/train.py", line=3))
    sides = api.Performance(1, None, 100), api.Performance(2, None, 200)
    result = api.SpeedupResult(2, [1.5, 2.5], [change] * bool(workers), 3, *sides)
    spec = api.ExperimentSpec(command=api.Command(COMMAND))
    return api.Experiment(name, reason=reason, spec=spec, speedup=api.Speedup(site, result=result))


def ask(*experiments, command=COMMAND, **site):
    proved = proved_for("team/train", command, replace(HERE, **site), experiments)
    assert b"private" not in bytes(proved)
    return proved


def test_the_latest_speedup_on_a_like_machine_holds():
    elsewhere = speedup("newest", "32", site=replace(HERE, cores=64))
    proved = ask(elsewhere, speedup("newer", "6"), speedup("older"))
    assert (proved.experiment, [each.to for each in proved.changes]) == ("newer", ["6"])


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"command": [*COMMAND, "--larger"]}, "another command"),
        ({"directory": "/other", "script_digest": "other"}, "another script"),
        ({"cores": 2}, "number of cores"),
        ({"gpus": []}, "other GPUs"),
        ({"processor": "Slow CPU"}, "another processor"),
    ],
)
def test_an_unlike_run_gets_the_reason_and_no_change(difference, words):
    proved = ask(speedup("only"), **difference)
    assert (proved.changes, words in proved.why_none) == ([], True)


def test_a_script_that_has_moved_or_been_edited_is_still_the_job():
    moved, edited = ask(speedup("a"), directory="/copy"), ask(speedup("a"), script_digest="new")
    assert [(len(each.changes), each.is_edited) for each in (moved, edited)] == [(1, 0), (1, 1)]


def test_a_later_search_undoes_a_proof_only_if_it_had_the_time():
    assert ask(speedup("hurried", "", Reason.TIME_LIMIT), speedup("proved")).experiment == "proved"
    assert "no gain" in ask(speedup("later", "", Reason.NOTHING_PROVED), speedup("proved")).why_none
    assert "nothing has been proved" in ask().why_none
