"""A local trial outlives its optimizer, and the next one takes it up where it is."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from tests.manifests.morphling.manifests import changed, dumped
from tests.optimizer.engine.scripts import Gate, grid, states, was_recovered
from tests.optimizer.tuning.morphling import stand_ins
from tests.support.stack import Stack, has_ended
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError
from trimtab_core.running_trials import RUNNING_TRIALS

OPTIMIZER = "optimizer-service"
# Not `$$`, which in a container's command stands for one `$`.
HOLD = "sh -c 'echo $PPID' >> held; while [ ! -e open ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def stack(home):
    with Stack(home, TRIMTAB_TRIAL_GPUS="4") as own:
        yield own


@pytest.fixture(autouse=True)
def nothing_is_kept_afterwards(home, stack):
    yield
    assert not list((home / "trials" / RUNNING_TRIALS).glob("*"))


def held(folder):
    """The pids of the commands that have come to `HOLD`."""
    file = folder / "held"
    return wait_for(lambda: file.exists() and [*map(int, file.read_text().split())])


def ends_meanwhile(stack, folder, by=signal.SIGKILL):
    """Lets the held command end while there is no optimizer, and returns its pid."""
    (pid,) = held(folder)
    with stack.without(OPTIMIZER, by=by):
        (folder / "open").touch()
        wait_for(lambda: has_ended(pid))
    return pid


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def shell(folder, script):
    return ["sh", "-c", f"cd {folder}; {script}"]


def recovered(client, name):
    wait_for(lambda: was_recovered(client.experiment(name)), ignoring=UnavailableError)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_trial_goes_on_and_what_it_printed_before_still_counts(stack, client, tmp_path, number):
    command = shell(tmp_path, f"echo early=3; {HOLD}; echo y=5")
    name = grid(client, command, 1, wait=False).name
    pids = held(tmp_path)
    wait_for(lambda: "early=3" in stack.cli("logs", name).stdout)
    optimizer = stack.process(OPTIMIZER)["pid"]
    os.kill(optimizer, number)
    wait_for(lambda: stack.process(OPTIMIZER)["pid"] not in (optimizer, None))
    stack.wait_until_healthy()
    (tmp_path / "open").touch()
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.metrics, trial.restarts, held(tmp_path)) == ({"early": 3, "y": 5}, 0, pids)
    assert "restarted while a trial ran" in " ".join(trial.notes)
    log = stack.cli("logs", name).stdout
    assert (log.count("early=3"), log.count("y=5")) == (1, 1)


def test_a_trial_that_failed_meanwhile_has_its_own_reason(stack, client, tmp_path):
    command = shell(tmp_path, f"{HOLD}; echo no such model >&2; exit 3")
    name = grid(client, command, 1, wait=False).name
    pid = ends_meanwhile(stack, tmp_path)
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.state, held(tmp_path)) == ("failed", [pid])
    assert "exited with status 3: no such model" in trial.message


def test_repeats_go_on_from_the_run_that_was_under_way(stack, client, tmp_path):
    script = f"echo >> runs; n=$(wc -l < runs); if [ $n = 3 ]; then {HOLD}; fi; echo y=$n"
    name = grid(client, shell(tmp_path, script), 1, warmups=1, repeats=3, wait=False).name
    held(tmp_path)
    with stack.without(OPTIMIZER):
        (tmp_path / "open").touch()
    (trial,) = client.wait_for_experiment(name).trials
    assert [run.metrics["y"] for run in trial.runs] == [2, 3, 4]


def test_its_gpu_stays_its_own(stack, client, tmp_path):
    script = f"mkdir gpu || exit 9; {HOLD}; rmdir gpu; echo y=1"
    holding = grid(client, shell(tmp_path, script), 1, gpus=1, wait=False).name
    held(tmp_path)
    waiting = [grid(client, shell(tmp_path, script), 1, gpus=1, wait=False).name for _ in "ab"]
    wait_for(lambda: all(states(client.experiment(name)) == ["pending"] for name in waiting))
    stack.kill(OPTIMIZER)
    for name in (holding, *waiting):
        recovered(client, name)
    (tmp_path / "open").touch()
    for name in (holding, *waiting):
        assert states(client.wait_for_experiment(name)) == ["succeeded"]


def test_stop_ends_a_trial_that_was_taken_up(stack, client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 1, wait=False).name
    gate.pids(1)
    stack.kill(OPTIMIZER)
    recovered(client, name)
    assert len(gate.left_running()) == 3
    client.stop_experiment(name)
    assert (states(client.experiment(name)), gate.left_running()) == (["killed"], [])


def test_a_trial_whose_keeper_was_killed_meanwhile_starts_again(stack, client, tmp_path):
    name = grid(client, shell(tmp_path, f"{HOLD}; echo y=1"), 1, wait=False).name
    (pid,) = held(tmp_path)
    keeper = parent_of(pid)
    with stack.without(OPTIMIZER):
        os.kill(keeper, signal.SIGKILL)
        wait_for(lambda: has_ended(pid))
        (tmp_path / "open").touch()
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.state, trial.restarts, len(held(tmp_path))) == ("succeeded", 1, 2)


def test_of_a_flood_of_output_the_start_and_the_end_are_read_again(stack, client, tmp_path):
    flood = "yes $(printf %01000d 0) | head -c 30000000; echo"
    command = shell(tmp_path, f"echo early=3; {HOLD}; {flood}; echo y=5")
    name = grid(client, command, 1, wait=False).name
    ends_meanwhile(stack, tmp_path)
    (trial,) = client.wait_for_experiment(name).trials
    assert trial.metrics == {"early": 3, "y": 5}
    assert "could not be read again" in " ".join(trial.notes)


def serve(client, name, folder, *, server=f"exec {stand_ins.SERVICE}", before_client=":"):
    """One of Morphling's trials. Each server notes its start."""
    namespace, _, short = name.partition("/")
    scripts = {
        "example/server": f"echo >> servers; {server}",
        "example/client": f"{before_client}; exec {stand_ins.CLIENT}",
    }
    images = {image: shlex.join(shell(folder, script)) for image, script in scripts.items()}
    document = changed(
        {
            "metadata.name": short,
            "metadata.namespace": namespace,
            "spec.maxNumTrials": 1,
            "spec.trimtab": {"confirmations": 0},
        }
    )
    client.apply(dumped(document), images=images, wait=False)


def outcome(client, name, folder):
    (trial,) = client.wait_for_experiment(name).trials
    starts = (folder / "servers").read_text().count("\n")
    return trial.state, trial.metrics.get("qps"), trial.restarts, starts


def test_a_service_and_its_client_both_go_on(stack, client, name, tmp_path):
    serve(client, name, tmp_path, before_client=HOLD)
    held(tmp_path)
    stack.kill(OPTIMIZER)
    recovered(client, name)
    (tmp_path / "open").touch()
    assert outcome(client, name, tmp_path) == ("succeeded", 1, 0, 1)


def test_a_client_that_could_not_save_its_result_runs_again(stack, client, name, tmp_path):
    serve(client, name, tmp_path, before_client=HOLD)
    ends_meanwhile(stack, tmp_path)
    assert outcome(client, name, tmp_path) == ("succeeded", 1, 1, 2)


def test_a_service_that_was_being_ended_did_not_crash(stack, client, name, tmp_path):
    optimizer = stack.process(OPTIMIZER)["pid"]
    server = f"trap 'kill -9 {optimizer}; exit' TERM; {stand_ins.SERVICE} & wait"
    serve(client, name, tmp_path, server=server)
    recovered(client, name)
    assert outcome(client, name, tmp_path) == ("succeeded", 1, 0, 1)


def test_a_trial_that_was_being_ended_does_not_succeed(stack, client, tmp_path):
    optimizer = stack.process(OPTIMIZER)["pid"]
    script = f"trap 'kill -9 {optimizer}; exit 0' TERM; echo y=1; sleep 600 & wait"
    name = grid(client, shell(tmp_path, script), 1, trial_timeout_seconds=1, wait=False).name
    recovered(client, name)
    (trial,) = client.wait_for_experiment(name).trials
    assert trial.state == "failed"
    assert "was being ended" in trial.message


def test_its_folder_stays_while_it_waits_for_the_next_optimizer(stack, client, tmp_path):
    script = f"{HOLD}; touch $TRIMTAB_TRIAL_DIR/checkpoint && echo y=1"
    name = grid(client, shell(tmp_path, script), 1, wait=False).name
    ends_meanwhile(stack, tmp_path, by=signal.SIGTERM)
    (trial,) = client.wait_for_experiment(name).trials
    assert (trial.state, Path(trial.folder, "checkpoint").exists()) == ("succeeded", True)


def test_a_trial_that_was_cut_off_through_its_keeper_does_not_succeed(client, tmp_path):
    script = f"trap 'exit 0' TERM; echo y=1; {HOLD}; echo y=100"
    name = grid(client, shell(tmp_path, script), 1, wait=False).name
    os.kill(parent_of(*held(tmp_path)), signal.SIGTERM)
    assert states(client.wait_for_experiment(name)) == ["failed"]


def test_trials_do_not_mind_the_death_of_the_process_that_forks_keepers(client, tmp_path):
    name = grid(client, shell(tmp_path, f"{HOLD}; echo y=1"), 2, wait=False).name
    forker = parent_of(parent_of(*held(tmp_path)))
    assert b"runners.local.shim" in Path(f"/proc/{forker}/cmdline").read_bytes()
    os.kill(forker, signal.SIGKILL)
    (tmp_path / "open").touch()
    trials = client.wait_for_experiment(name).trials
    assert [(trial.state, trial.restarts) for trial in trials] == [("succeeded", 0)] * 2
    assert len(held(tmp_path)) == 2


def test_the_process_that_forks_keepers_ends_with_its_optimizer(stack, client, tmp_path):
    name = grid(client, shell(tmp_path, f"{HOLD}; echo y=1"), 1, wait=False).name
    (pid,) = held(tmp_path)
    forker = parent_of(parent_of(pid))
    with stack.without(OPTIMIZER):
        wait_for(lambda: has_ended(forker))
        assert not has_ended(pid)
        (tmp_path / "open").touch()
    assert states(client.wait_for_experiment(name)) == ["succeeded"]


def test_a_trial_does_not_mind_the_removal_of_the_trials_folder(home, client, tmp_path):
    name = grid(client, shell(tmp_path, f"{HOLD}; echo y=1"), 1, wait=False).name
    pids = held(tmp_path)
    shutil.rmtree(home / "trials")
    (tmp_path / "open").touch()
    assert (states(client.wait_for_experiment(name)), held(tmp_path)) == (["succeeded"], pids)


def test_down_ends_the_trials_of_a_supervisor_that_was_killed(home, stack, client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 1, wait=False).name
    gate.pids(1)
    supervisor = json.loads((home / "run/state.json").read_text())["pid"]
    os.kill(supervisor, signal.SIGKILL)
    wait_for(lambda: has_ended(supervisor))
    stack.down()
    assert not gate.left_running()
    gate.open()
    stack.up()
    with stack.client() as later:
        assert [trial.restarts for trial in later.wait_for_experiment(name).trials] == [1]
