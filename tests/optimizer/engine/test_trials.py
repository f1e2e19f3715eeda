"""Real trials on the local runner."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.optimizer.engine.scripts import Gate, grid, states
from tests.support.waiting import wait_for
from trimtab.errors import AccessDeniedError, AlreadyExistsError, InvalidInputError, NotFoundError


def log_of(client, trial):
    return b"".join(client.trial_log(trial.name)).decode()


def test_every_failure_has_its_reason_and_none_wins(client):
    script = """case {x} in
        1) echo y=0; echo broken >&2; exit 3;;  2) echo y=nan;;  3) echo z=0;;
        4) kill -SEGV $$;;  5) kill -KILL 0;;  6) echo y=5 >&2;; esac"""
    experiment = grid(client, ["sh", "-c", script], 6, maximize=(), minimize="y", parallel=3)
    reasons = ["Error", "MetricInvalid", "MetricMissing", "Error", "Error", "Completed"]
    assert [trial.reason for trial in experiment.trials] == reasons
    assert experiment.trials[0].message == "the command exited with status 3: broken"
    assert (experiment.state, experiment.best.values) == ("succeeded", {"x": "6"})
    assert "[trimtab: MetricInvalid: it printed y=nan" in log_of(client, experiment.trials[1])


def test_a_tree_over_its_memory_limit_is_killed(client):
    program = """import os, time
if {x} > 1:
    os.fork(); held = b"x" * 120 * 2**20; time.sleep(600)
print("y=1")"""
    experiment = grid(client, [sys.executable, "-c", program], 2, memory="200Mi")
    assert [trial.reason for trial in experiment.trials] == ["Completed", "OOMKilled"]
    assert "over its memory limit of 200 MiB" in experiment.trials[1].message


def test_a_spike_too_short_to_be_sampled_still_breaks_the_limit(client):
    command = [sys.executable, "-Sc", "import os; b'{x}' * 50 * 2**20; print('y=1'); os._exit(0)"]
    assert grid(client, command, 1, memory="40Mi").trials[0].reason == "OOMKilled"


def test_a_trial_that_ignores_sigterm_is_killed_at_its_time_limit(client, tmp_path):
    gate = Gate(tmp_path)
    command = [*gate.command[:2], f"trap '' TERM; {gate.command[2]}"]
    experiment = grid(client, command, 1, trial_timeout_seconds=5)
    assert (experiment.state, experiment.trials[0].reason) == ("failed", "DeadlineExceeded")
    assert gate.pids(1)
    assert not gate.left_running()


def test_a_finished_trial_leaves_no_process(client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 1, wait=False).name
    gate.pids(1)
    gate.open()
    assert client.wait_for_experiment(name).state == "succeeded"
    assert not gate.left_running()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_parallel_trials_have_their_own_group_folder_port_and_cores(client, tmp_path):
    program = f"""import json, os, pathlib, time
folder = pathlib.Path(os.environ["TRIMTAB_TRIAL_DIR"])
(folder / "facts").write_text(json.dumps(
    [os.getpgrp(), str(folder), os.environ["TRIMTAB_PORT"], *os.sched_getaffinity(0)]))
meeting = pathlib.Path("{tmp_path}"); (meeting / "{{x}}").touch()
while len(list(meeting.iterdir())) < 2: time.sleep(0.05)
print("y=1")"""
    experiment = grid(client, [sys.executable, "-c", program], 2, parallel=2, cpu=1)
    facts = [json.loads(Path(trial.folder, "facts").read_text()) for trial in experiment.trials]
    assert [len(each) for each in facts] == [4, 4]
    assert all(first != second for first, second in zip(*facts, strict=True))
    client.delete_experiment(experiment.name)
    assert not Path(experiment.trials[0].folder).exists()
    with pytest.raises(NotFoundError):
        client.trial(experiment.trials[0].name)


def test_a_trial_has_its_callers_directory_and_environment_but_no_secret(stack, client, tmp_path):
    variables = {
        "PRIVATE": "the-callers-own",
        "TRIMTAB_TOKEN": stack.token(),
        "COPY": f"Bearer {stack.token()}",
        "TRIMTAB_JOB": "outer/job",
        "TRIMTAB_RUN_ID": "outer",
    }
    words = ["tune", "--param=x=1", "--maximize=y", "--", "sh", "-c", "env > seen; echo y=$x"]
    result = stack.json(*words, env=variables, cwd=tmp_path)
    seen = (tmp_path / "seen").read_text()
    assert "PRIVATE=the-callers-own" in seen
    assert "TRIMTAB_DISABLED=1" in seen
    for secret in (stack.token(), stack.mongo_url, stack.nats_url, "TRIMTAB_JOB=", "_RUN_ID="):
        assert secret not in seen
    assert "the-callers-own" not in json.dumps([result, client.resource(result["name"])])


def test_warm_ups_are_not_measured_and_repeats_give_a_spread(client, tmp_path):
    script = f"cd {tmp_path}; echo >> runs{{x}}; echo y=$(wc -l < runs{{x}})"
    (trial,) = grid(client, ["sh", "-c", script], 1, warmups=2, repeats=3).trials
    assert [run.metrics["y"] for run in trial.runs] == [3, 4, 5]
    assert (trial.metrics, trial.spread) == ({"y": 4}, {"y": 1})
    assert log_of(client, trial).startswith("[trimtab: warm-up 1]\ny=1\n")


def test_the_leaders_are_measured_again(client, tmp_path):
    script = f"cd {tmp_path}; [ {{x}} = 1 ] && mkdir luck && echo y=9 || echo y={{x}}"
    experiment = grid(client, ["sh", "-c", script], 5, confirmations=None)
    assert experiment.best.values == {"x": "5"}
    assert [len(trial.runs) for trial in experiment.trials] == [3, 1, 1, 2, 5]


def test_a_leader_is_warmed_up_again_after_others_have_run(client, tmp_path):
    script = f"cd {tmp_path}; grep -qs {{x}} cache && echo y={{x}} || echo y=0; echo {{x}} > cache"
    experiment = grid(client, ["sh", "-c", script], 2, confirmations=None, warmups=1)
    assert [{run.metrics["y"] for run in trial.runs} for trial in experiment.trials] == [{1}, {2}]


def test_a_poor_trial_is_stopped_early(client):
    script = "[ {x} = 4 ] && { echo y=0; echo y=0; sleep 600; }; echo y=1; echo y=2; echo y=3"
    experiment = grid(client, ["sh", "-c", script], 5, early_stopping=True)
    assert states(experiment) == ["succeeded"] * 3 + ["killed", "succeeded"]
    assert experiment.trials[3].reason == "EarlyStopped"


def test_a_long_log_keeps_its_start_and_its_end(client):
    script = "echo first; seq -f %0300.0f 12000; printf y={x}"
    (trial,) = grid(client, ["sh", "-c", script], 1).trials
    log = log_of(client, trial)
    assert log.startswith(f"first\n{1:0300}\n")
    assert log.endswith(f"\n{12000:0300}\ny=1\n")
    assert "MiB of output left out" in log
    assert len(log) < 2 * 2**20


def test_a_log_can_be_followed(client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, ["sh", "-c", f"echo early; {gate.command[2]}"], 1, wait=False).name
    log = client.trial_log(wait_for(lambda: client.experiment(name).trials)[0].name, follow=True)
    assert next(log) == b"early\n"
    gate.open()
    assert b"".join(log) == b"y=1\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cpu": 10_000}, "--oversubscribe"),
        ({"memory": "100Ti"}, "--oversubscribe"),
        ({"algorithm": "magic"}, "algorithm: 'magic'"),
        ({"baseline": {"z": 1}}, "baseline: 'z'"),
        ({"trials": 0}, "trials: 0"),
        ({"minimize": "y"}, "named twice"),
        ({"goal": float("nan")}, "goal: nan"),
        ({"timeout_seconds": float("nan")}, "timeout_seconds"),
        ({"name": "a/b/c"}, "name: "),
    ],
)
def test_bad_input_is_refused_at_submission(client, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        grid(client, ["echo", "y={x}"], 2, **options)


def test_oversubscribing_is_recorded(client):
    experiment = grid(client, ["echo", "y={x}"], 1, cpu=10_000, oversubscribe=True)
    assert experiment.trials[0].notes[0].startswith("oversubscribed: a trial asked for 10000 cores")
    assert experiment.notes == experiment.trials[0].notes


def test_awkward_names_and_values_stay_text(client, name):
    values = ["$(id) `id`; *", "%s {x} \n 'é'"]
    command = ["sh", "-c", 'printf "%s" "$1"; echo " val/a.b=1"', "-", "{a.$b}"]
    name += " .$*>"
    experiment = client.tune(command, {"a.$b": values}, maximize="val/a.b", name=name)
    for trial in experiment.trials:
        assert f"{trial.values['a.$b']} val/a.b=1" in log_of(client, trial)
    assert sorted(trial.values["a.$b"] for trial in experiment.trials) == values
    with pytest.raises(AlreadyExistsError):
        grid(client, ["true"], 1, name=name)


def test_the_trainer_token_starts_nothing(stack):
    with stack.client("trainer") as trainer:
        with pytest.raises(AccessDeniedError):
            grid(trainer, ["echo", "y={x}"], 1)
        with pytest.raises(AccessDeniedError):
            trainer.apply(b"kind: Trial")


def test_events_tell_of_each_trial_and_of_the_best(client, name):
    grid(client, ["echo", "y={x}"], 2, name=name, job="team/train")

    def all_events():
        events = list(client.events(since_seconds=600, follow=False, subject=name))
        # A slow machine adds these.
        events = [event for event in events if event["type"] != "trial.usage"]
        return len(events) == 5 and events

    # A trial and its experiment have an outbox each, and ids sort in the order of their making.
    events = sorted(wait_for(all_events), key=lambda event: event["id"])
    assert [(event["type"], event["data"]["state"]) for event in events] == [
        *[("trial.started", "running"), ("trial.finished", "succeeded")] * 2,
        ("experiment.finished", "succeeded"),
    ]
    assert [event["data"]["number"] for event in events[:4]] == [1, 1, 2, 2]
    data = events[-1]["data"]
    assert (data["name"], data["job"]) == (name, "team/train")
    assert json.dumps([data["best"]["values"], data["best"]["metrics"]]) == '[{"x": 2}, {"y": 2.0}]'
    assert len({event["traceparent"].split("-")[1] for event in events}) == 1
