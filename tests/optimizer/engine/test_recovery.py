"""Experiments and local trials outlast the death of their service, its store and a replica.

Starting the optimizer takes seconds, so the scenarios that need it gone share one outage. Each is
a generator: the optimizer goes at its first `yield`, and is back after its second.
"""

import json
import os
import shlex
import shutil
import signal
import sys
import uuid
from functools import cache
from pathlib import Path

import pytest

import trimtab
from tests.manifests.morphling.manifests import changed, dumped
from tests.optimizer.engine.scripts import Gate, grid, states, was_recovered
from tests.optimizer.tuning.morphling import stand_ins
from tests.support.stack import Stack, free_port, has_ended
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError
from trimtab_core.running_trials import RUNNING_TRIALS

OPTIMIZER = "optimizer-service"
# Not `$$`, which in a container's command stands for one `$`.
HOLD = "sh -c 'echo $PPID' >> held; while [ ! -e open ]; do sleep 0.2; done"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(
        tmp_path_factory.mktemp("home"), TRIMTAB_LEASE_SECONDS="3", TRIMTAB_TRIAL_GPUS="4,7"
    ) as own:
        yield own


class Scene:
    """The experiments of one scenario, whose commands run in a folder of its own."""

    def __init__(self, stack, client, folder):
        self.stack, self.client, self.folder = stack, client, folder

    def start(self, script, count=1, **options):
        return grid(self.client, self._shell(script), count, wait=False, **options).name

    def serve(self, *, server=f"exec {stand_ins.SERVICE}", before_client=":"):
        """Start one of Morphling's trials. Each server notes its start."""
        scripts = {
            "example/server": f"echo >> servers; {server}",
            "example/client": f"{before_client}; exec {stand_ins.CLIENT}",
        }
        images = {image: shlex.join(self._shell(script)) for image, script in scripts.items()}
        changes = {
            "metadata.name": f"served-{uuid.uuid4().hex[:12]}",
            "spec.maxNumTrials": 1,
            "spec.trimtab": {"confirmations": 0},
        }
        (experiment,) = self.client.apply(dumped(changed(changes)), images=images, wait=False)
        return experiment.name

    def held(self):
        """The pids of the commands that have come to `HOLD`."""
        file = self.folder / "held"
        return wait_for(lambda: file.exists() and [*map(int, file.read_text().split())])

    def open(self):
        (self.folder / "open").touch()

    def let_end(self):
        (pid,) = self.held()
        self.open()
        wait_for(lambda: has_ended(pid))
        return pid

    def log(self, name):
        trials = self.client.experiment(name).trials
        return b"".join(self.client.trial_log(trials[0].name)).decode()

    def recovered(self, name):
        wait_for(lambda: was_recovered(self.client.experiment(name)), ignoring=UnavailableError)

    def ended(self, name):
        """The experiment once it has ended, when none of its runs may be kept any longer."""
        experiment = self.client.wait_for_experiment(name)
        assert not list((self.stack.home / "trials" / RUNNING_TRIALS).glob(f"{experiment.uid}.*"))
        return experiment

    def served(self, name):
        (trial,) = self.ended(name).trials
        starts = (self.folder / "servers").read_text().count("\n")
        return trial.state, trial.metrics.get("qps"), trial.restarts, starts

    def _shell(self, script):
        return ["sh", "-c", f"cd {self.folder}; {script}"]


@pytest.fixture
def scene(stack, client, tmp_path):
    return Scene(stack, client, tmp_path)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def at_trial_8_of_20_it_ends_with_20(scene):
    gate = Gate(scene.folder, first_held=8)
    name = grid(scene.client, gate.command, 20, parallel=2, wait=False).name
    gate.pids(2)
    before = scene.client.experiment(name).trials
    yield
    gate.open()
    wait_for(lambda: not gate.left_running())
    yield
    ended = scene.ended(name)
    assert states(ended) == ["succeeded"] * 20
    assert ended.trials[:7] == before[:7]
    assert sorted(gate.starts()) == [*range(1, 21)]
    assert [(t.metrics["y"], t.restarts) for t in ended.trials] == [(x, 0) for x in range(1, 21)]
    assert was_recovered(ended)


def the_default_search_goes_on_and_its_follower_with_it(scene):
    script = f"""cd {scene.folder}; echo {{x}} >> starts
        if [ $(wc -l < starts) = 8 ]; then {HOLD}; fi; echo y={{x}}"""
    words = ["tune", "--json", "--param=x=1..99", "--maximize=y", "--confirm=0", "--"]
    with scene.stack.spawn(sys.executable, "-m", "trimtab_cli", *words, "sh", "-c", script) as tune:
        scene.held()
        yield
        yield
        scene.open()
        tune.communicate()
    starts = (scene.folder / "starts").read_text().split()
    assert (tune.returncode, len(starts), len(set(starts))) == (0, 20, 20)


def a_trial_goes_on_and_what_it_printed_before_still_counts(scene):
    name = scene.start(f"echo early=3; {HOLD}; echo y=5")
    pids = scene.held()
    wait_for(lambda: "early=3" in scene.log(name))
    yield
    yield
    scene.open()
    (trial,) = scene.ended(name).trials
    assert (trial.metrics, trial.restarts, scene.held()) == ({"early": 3, "y": 5}, 0, pids)
    assert "restarted while a trial ran" in " ".join(trial.notes)
    log = scene.log(name)
    assert (log.count("early=3"), log.count("y=5")) == (1, 1)


def a_trial_that_failed_meanwhile_has_its_own_reason(scene):
    name = scene.start(f"{HOLD}; echo no such model >&2; exit 3")
    scene.held()
    yield
    pid = scene.let_end()
    yield
    (trial,) = scene.ended(name).trials
    assert (trial.state, scene.held()) == ("failed", [pid])
    assert "exited with status 3: no such model" in trial.message


def repeats_go_on_from_the_run_that_was_under_way(scene):
    script = f"echo >> runs; n=$(wc -l < runs); if [ $n = 3 ]; then {HOLD}; fi; echo y=$n"
    name = scene.start(script, warmups=1, repeats=3)
    scene.held()
    yield
    scene.open()
    yield
    (trial,) = scene.ended(name).trials
    assert [run.metrics["y"] for run in trial.runs] == [2, 3, 4]


def its_gpus_stay_its_own(scene):
    script = f"mkdir gpus || exit 9; {HOLD}; rmdir gpus; echo y=1"
    holding = scene.start(script, gpus=2)
    scene.held()
    waiting = [scene.start(script, gpus=2) for _ in "ab"]
    wait_for(lambda: all(states(scene.client.experiment(name)) == ["pending"] for name in waiting))
    yield
    yield
    for name in (holding, *waiting):
        scene.recovered(name)
    scene.open()
    for name in (holding, *waiting):
        assert states(scene.ended(name)) == ["succeeded"]


def stop_ends_a_trial_that_was_taken_up(scene):
    gate = Gate(scene.folder)
    name = grid(scene.client, gate.command, 1, wait=False).name
    gate.pids(1)
    yield
    yield
    scene.recovered(name)
    assert len(gate.left_running()) == 3
    scene.client.stop_experiment(name)
    assert gate.left_running() == []
    assert states(scene.ended(name)) == ["killed"]


def a_trial_whose_shim_was_killed_meanwhile_starts_again(scene):
    name = scene.start(f"{HOLD}; echo y=1")
    (pid,) = scene.held()
    yield
    os.kill(parent_of(pid), signal.SIGKILL)
    wait_for(lambda: has_ended(pid))
    scene.open()
    yield
    (trial,) = scene.ended(name).trials
    assert (trial.state, trial.restarts, len(scene.held())) == ("succeeded", 1, 2)


def of_a_flood_of_output_the_start_and_the_end_are_read_again(scene):
    flood = "yes $(printf %01000d 0) | head -c 30000000; echo"
    name = scene.start(f"echo early=3; {HOLD}; {flood}; echo y=5")
    scene.held()
    yield
    scene.let_end()
    yield
    (trial,) = scene.ended(name).trials
    assert trial.metrics == {"early": 3, "y": 5}
    assert "could not be read again" in " ".join(trial.notes)


def a_service_and_its_client_both_go_on(scene):
    name = scene.serve(before_client=HOLD)
    scene.held()
    yield
    yield
    scene.recovered(name)
    scene.open()
    assert scene.served(name) == ("succeeded", 1, 0, 1)


def a_client_that_could_not_save_its_result_runs_again(scene):
    name = scene.serve(before_client=HOLD)
    scene.held()
    yield
    scene.let_end()
    yield
    assert scene.served(name) == ("succeeded", 1, 1, 2)


def the_fork_server_ends_with_its_optimizer(scene):
    name = scene.start(f"{HOLD}; echo y=1")
    (pid,) = scene.held()
    fork_server = parent_of(parent_of(pid))
    yield
    wait_for(lambda: has_ended(fork_server))
    assert not has_ended(pid)
    scene.open()
    yield
    assert states(scene.ended(name)) == ["succeeded"]


def its_folder_stays_while_it_waits_for_the_next_optimizer(scene):
    name = scene.start(f"{HOLD}; touch $TRIMTAB_TRIAL_DIR/checkpoint && echo y=1")
    scene.held()
    yield
    scene.let_end()
    yield
    (trial,) = scene.ended(name).trials
    assert (trial.state, Path(trial.folder, "checkpoint").exists()) == ("succeeded", True)


def no_run_at_all_is_kept_afterwards(scene):
    """Comes last, so that its last step follows the end of every other scenario."""
    yield
    yield
    assert not list((scene.stack.home / "trials" / RUNNING_TRIALS).glob("*"))


SCENARIOS = {
    signal.SIGKILL: [
        at_trial_8_of_20_it_ends_with_20,
        the_default_search_goes_on_and_its_follower_with_it,
        a_trial_goes_on_and_what_it_printed_before_still_counts,
        a_trial_that_failed_meanwhile_has_its_own_reason,
        repeats_go_on_from_the_run_that_was_under_way,
        its_gpus_stay_its_own,
        stop_ends_a_trial_that_was_taken_up,
        a_trial_whose_shim_was_killed_meanwhile_starts_again,
        of_a_flood_of_output_the_start_and_the_end_are_read_again,
        a_service_and_its_client_both_go_on,
        a_client_that_could_not_save_its_result_runs_again,
        the_fork_server_ends_with_its_optimizer,
        no_run_at_all_is_kept_afterwards,
    ],
    signal.SIGTERM: [
        a_trial_goes_on_and_what_it_printed_before_still_counts,
        its_folder_stays_while_it_waits_for_the_next_optimizer,
        no_run_at_all_is_kept_afterwards,
    ],
}


@pytest.fixture(scope="module")
def outage(stack, tmp_path_factory):
    """Takes a signal's scenarios through an outage, once. Gives each one's error, or None."""

    @cache
    def by(number):
        outcomes = {}

        def advance():
            for scenario in [each for each in steps if each not in outcomes]:
                try:
                    next(steps[scenario])
                except StopIteration:
                    outcomes[scenario] = None
                except Exception as error:
                    outcomes[scenario] = error

        with stack.client() as client:
            steps = {
                scenario: scenario(Scene(stack, client, tmp_path_factory.mktemp("scene")))
                for scenario in SCENARIOS[number]
            }
            advance()
            with stack.without(OPTIMIZER, by=number):
                advance()
            wait_for(lambda: client.experiments(), ignoring=UnavailableError)
            advance()
        return outcomes

    return by


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("number", "scenario"),
    [
        pytest.param(number, scenario, id=f"{number.name}-{scenario.__name__}")
        for number, scenarios in SCENARIOS.items()
        for scenario in scenarios
    ],
)
def test_after_the_optimizer_gets(outage, number, scenario):
    if error := outage(number)[scenario]:
        raise error


def test_a_service_that_was_being_ended_did_not_crash(stack, scene):
    optimizer = stack.process(OPTIMIZER)["pid"]
    name = scene.serve(server=f"trap 'kill -9 {optimizer}; exit' TERM; {stand_ins.SERVICE} & wait")
    scene.recovered(name)
    assert scene.served(name) == ("succeeded", 1, 0, 1)


def test_a_trial_that_was_being_ended_does_not_succeed(stack, scene):
    optimizer = stack.process(OPTIMIZER)["pid"]
    script = f"trap 'kill -9 {optimizer}; exit 0' TERM; echo y=1; sleep 600 & wait"
    # The limit leaves a busy machine the time to set the trap.
    name = scene.start(script, trial_timeout_seconds=5)
    scene.recovered(name)
    (trial,) = scene.ended(name).trials
    assert trial.state == "failed"
    assert "was being ended" in trial.message


def test_a_trial_that_was_cut_off_through_its_shim_does_not_succeed(scene):
    name = scene.start(f"trap 'exit 0' TERM; echo y=1; {HOLD}; echo y=100")
    os.kill(parent_of(*scene.held()), signal.SIGTERM)
    assert states(scene.ended(name)) == ["failed"]


def test_trials_do_not_mind_the_death_of_the_fork_server(scene):
    name = scene.start(f"{HOLD}; echo y=1", 2)
    fork_server = parent_of(parent_of(*scene.held()))
    assert b"runners.local.shim" in Path(f"/proc/{fork_server}/cmdline").read_bytes()
    os.kill(fork_server, signal.SIGKILL)
    scene.open()
    trials = scene.ended(name).trials
    assert [(trial.state, trial.restarts) for trial in trials] == [("succeeded", 0)] * 2
    assert len(scene.held()) == 2


def test_a_trial_does_not_mind_the_removal_of_the_trials_folder(stack, scene):
    name = scene.start(f"{HOLD}; echo y=1")
    pids = scene.held()
    shutil.rmtree(stack.home / "trials")
    scene.open()
    assert (states(scene.ended(name)), scene.held()) == (["succeeded"], pids)


def test_parallel_trials_are_given_different_gpus(client, tmp_path):
    gate = Gate(tmp_path)
    command = ["sh", "-c", f"echo gpu=$CUDA_VISIBLE_DEVICES; {gate.command[2]}"]
    name = grid(client, command, 3, parallel=3, gpus=1, wait=False).name
    gate.pids(2)
    # Each trial reads the store before it asks for room, so any of them may be the one to wait.
    first = gate.starts()
    expected = ["running" if x in first else "pending" for x in (1, 2, 3)]
    wait_for(lambda: states(client.experiment(name)) == expected)
    gate.open()
    trials = client.wait_for_experiment(name).trials
    assert sorted(trials[x - 1].metrics["gpu"] for x in first) == [4, 7]


def test_gpus_are_given_out_in_their_order_and_a_freed_one_goes_to_the_next(client, tmp_path):
    def start(folder):
        folder.mkdir()
        gate = Gate(folder)
        command = ["sh", "-c", f"echo gpu=$CUDA_VISIBLE_DEVICES; {gate.command[2]}"]
        return gate, grid(client, command, 1, gpus=1, wait=False).name

    def gpu_of(gate, name):
        gate.open()
        return client.wait_for_experiment(name).trials[0].metrics["gpu"]

    held = []
    for each in "ab":
        gate, name = start(tmp_path / each)
        gate.pids(1)
        held.append((gate, name))
    waiting = start(tmp_path / "c")
    assert [gpu_of(*each) for each in (held[1], waiting, held[0])] == [7, 7, 4]


def test_a_trial_is_not_lost_while_mongodb_is_down(stack, client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 2, wait=False).name
    gate.pids(1)
    with stack.without("mongodb"):
        gate.open()
        wait_for(lambda: not gate.left_running())
    ended = wait_for(lambda: client.wait_for_experiment(name), ignoring=UnavailableError)
    assert (states(ended), gate.starts()) == (["succeeded"] * 2, [1, 2])


def test_a_replica_takes_over_from_a_frozen_one_which_then_changes_nothing(stack, client, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    name = grid(client, gate.command, 4, wait=False).name
    gate.pids(1)
    port = free_port()
    with (
        stack.replica(OPTIMIZER, f"--results-port={port}", f"--katib-port={port}") as (_, address),
        trimtab.Client(addresses={"optimizer": address}, token=stack.token()) as other,
    ):
        with stack.frozen(OPTIMIZER):
            wait_for(lambda: was_recovered(other.experiment(name)))
            gate.open()
            ended = other.wait_for_experiment(name)
        wait_for(lambda: f"{name} is no longer ours" in stack.log(OPTIMIZER))
        assert other.experiment(name) == ended
    assert (states(ended), gate.starts()) == (["succeeded"] * 4, [1, 2, 3, 4])
    assert not gate.left_running()


def test_down_leaves_nothing_running_and_up_goes_on(stack, tmp_path):
    gate = Gate(tmp_path, first_held=2)
    with stack.client() as client:
        name = grid(client, gate.command, 3, wait=False).name
    gate.pids(1)
    stack.down()
    left_running = gate.left_running()
    gate.open()
    stack.up()
    assert not left_running
    with stack.client() as client:
        assert states(client.wait_for_experiment(name)) == ["succeeded"] * 3
    assert gate.starts() == [1, 2, 2, 3]


def test_down_ends_the_trials_of_a_supervisor_that_was_killed(stack, client, tmp_path):
    gate = Gate(tmp_path)
    name = grid(client, gate.command, 1, wait=False).name
    gate.pids(1)
    supervisor = json.loads((stack.home / "run/state.json").read_text())["pid"]
    os.kill(supervisor, signal.SIGKILL)
    wait_for(lambda: has_ended(supervisor))
    stack.down()
    left_running = gate.left_running()
    gate.open()
    stack.up()
    assert not left_running
    with stack.client() as later:
        assert [trial.restarts for trial in Scene(stack, later, tmp_path).ended(name).trials] == [1]
