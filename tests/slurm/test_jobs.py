"""Jobs under the real Slurm."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.slurm import NODES, private_slurm
from tests.support.stack import TRIMTAB, Stack, free_port
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

MIB = 2**20
TASK = f"{sys.executable} {Path(__file__).with_name('task.py')}"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Listens on another address than the usual one, as on a login node."""
    settings = {"TRIMTAB_SHARE": "127.0.0.2", "TRIMTAB_LOST_AFTER_SECONDS": "15"}
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


@pytest.fixture(scope="module")
def cluster(stack, tmp_path_factory):
    with private_slurm(stack, tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


@pytest.fixture
def run(name):
    return f"{TRIMTAB} run --name {name} --"


def ended(client, name, count=1):
    def find():
        runs = client.runs(name)
        return len(runs) == count and all(each.ended_at for each in runs) and runs

    return wait_for(find, ignoring=NotFoundError, seconds=150, pause=0.2)


def started(slurm, client, name, script, *flags, tasks=2):
    """Submits a script, and returns its id once its tasks have joined their run."""
    job_id = slurm.submit(script, f"--nodes={tasks}", *flags)
    wait_for(lambda: slurm.output(job_id).count("ready") == tasks)
    wait_for(lambda: len(client.members(client.job(name).id)) == 2 * tasks, ignoring=NotFoundError)
    return job_id


def test_a_launcher_for_each_task_makes_one_run_with_its_allocation(slurm, client, name, run):
    flags = "-N2 --ntasks-per-node=2 -c2 --mem=1G --gres=gpu:2 --account=vision --time=90"
    job_id = slurm.submit(f"srun --gpu-bind=single:1 {run} {TASK} ends", *flags.split())
    slurm.wait_until_idle()
    (found,) = ended(client, name)
    granted, members = found.allocation, client.members(found.id)
    assert (found.state, found.attempt) == ("succeeded", 1)
    assert (granted.id, granted.account, granted.queue) == (job_id, "vision", "main")
    assert (granted.nodes, granted.tasks, granted.time_limit_seconds) == (2, 4, 5400)
    ranks = [(each.rank, each.host) for each in members if not each.owner]
    assert ranks == [(0, "n1"), (1, "n1"), (2, "n2"), (3, "n2")]
    held = [each.requested for each in members if each.owner]
    assert [(r.cpu_cores, r.memory_bytes, r.gpus) for r in held] == [(2, 512 * MIB, 1)] * 4


def test_a_launcher_for_each_node_around_torchrun(slurm, client, name, run):
    python = require_tool(str(ROOT / ".venv-frameworks/bin/python"))
    (slurm.folder / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for _ in range(5):\n"
        "    model(torch.ones(2)).sum().backward()\n"
        "    optimizer.step()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    torchrun = (
        f"{python} -m torch.distributed.run --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d "
        f"--rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-id=$SLURM_JOB_ID train.py"
    )
    script = f"srun {run} {torchrun}"
    job_id = slurm.submit(script, "-N2", "-c4", "--gres=gpu:2", env={"GLOO_SOCKET_IFNAME": "lo"})
    (found,) = ended(client, name)
    assert (found.state, found.attempt) == ("succeeded", 1), slurm.output(job_id)
    members = client.members(found.id)
    assert sorted(each.host for each in members if not each.owner) == ["n1", "n1", "n2", "n2"]
    assert [(m.host, m.requested.gpus) for m in members if m.owner] == [(n, 2) for n in NODES]


def test_each_step_is_a_run_though_its_tasks_end_before_their_peers_begin(slurm, client, name, run):
    in_turn = f"[ $SLURM_PROCID = 0 ] || until [ -e done ]; do sleep 0.1; done; {run} true; >done"
    script = f"srun bash -c {shlex.quote(in_turn)}; srun -N1 -n1 {run} false; {run} true"
    slurm.submit(script, "-N2")
    slurm.wait_until_idle()
    runs = reversed(ended(client, name, 3))
    assert [(r.allocation.step, r.state, r.attempt, r.usage[0].count) for r in runs] == [
        ("0", "succeeded", 1, 2),
        ("1", "failed", 1, 1),
        ("", "succeeded", 1, 1),
    ]


def test_each_task_of_an_array_is_a_run(slurm, client, name, run):
    array = slurm.submit(f"srun {run} test $SLURM_ARRAY_TASK_ID != 2", "--array=1-3", "--time=7")
    found = {each.allocation.id: each for each in ended(client, name, 3)}
    states = [found[f"{array}_{task}"].state for task in (1, 2, 3)]
    assert states == ["succeeded", "failed", "succeeded"]
    assert {each.allocation.time_limit_seconds for each in found.values()} == {420}


def test_a_requeue_is_the_next_attempt(slurm, client, name, run):
    script = f'srun {run} {TASK} $([ "$SLURM_RESTART_COUNT" ] && echo ends || echo dies)'
    job_id = started(slurm, client, name, script)
    slurm.run("scontrol", "requeuehold", job_id)
    (first,) = ended(client, name)
    assert first.failure.cause == "preempted"
    assert "requeued" in client.diagnose(name).findings[0].evidence[0]
    wait_for(lambda: slurm.run("squeue", "-h", "-o%T", "-j", job_id).stdout == "PENDING\n")
    slurm.run("scontrol", "release", job_id)
    slurm.run("scontrol", "update", f"job={job_id}", "StartTime=now")
    slurm.wait_until_idle()
    (second,) = ended(client, name)
    assert (second.id, second.attempt, second.state) == (first.id, 2, "succeeded")


@pytest.mark.parametrize(("how", "what"), [("dies", ""), ("saves", ""), ("dies", ".0")])
def test_scancel_is_no_crash(slurm, client, name, run, how, what):
    job_id = started(slurm, client, name, f"srun {run} {TASK} {how}")
    slurm.run("scancel", *["--signal=TERM"] * bool(what), job_id + what)
    (found,) = ended(client, name)
    assert (found.state, found.failure.cause) == ("failed", "cancelled")
    assert found.exit_code == (0 if how == "saves" else 143)


@pytest.mark.parametrize("how", ["dies", "ignores"])
def test_a_preemption_is_no_crash_even_if_it_ends_in_sigkill(slurm, client, name, run, how):
    job_id = started(slurm, client, name, f"srun {run} {TASK} {how}")
    slurm.submit("true", "--partition=urgent", "--nodes=2", "--exclusive")
    (found,) = ended(client, name)
    assert (found.state == "lost", found.failure.cause) == (how == "ignores", "preempted")
    slurm.wait_until_idle()
    assert ("The job was preempted" in slurm.output(job_id)) == (how == "dies")


def test_the_task_that_crashed_is_named_when_slurm_ends_its_peers(slurm, client, name, run):
    job_id = started(slurm, client, name, f"srun --kill-on-bad-exit {run} {TASK} dies")
    (slurm.folder / f"fail-{job_id}-1").touch()
    ended(client, name)
    finding = client.diagnose(name).findings[0]
    assert (finding.cause, finding.ranks, finding.hosts) == ("crash", [1], ["n2"])


def test_time_limits_and_their_warnings(stack, slurm, client, name):
    """All at once, since Slurm's shortest limit is a minute."""
    scripts = {
        "tasks": (f"srun RUN {TASK} dies", "--time=1", "--signal=USR1@30"),
        "exec": (f"exec RUN {TASK} dies", "--time=1", "--signal=B:USR1@30"),
        "script": (f"RUN {TASK} dies; true", "--time=1"),
        "step": (f"srun --time=1 RUN {TASK} dies", "--time=60"),
    }
    ids = {
        key: slurm.submit(script.replace("RUN", f"{TRIMTAB} run --name {name}-{key} --"), *flags)
        for key, (script, *flags) in scripts.items()
    }
    causes = {key: ended(client, f"{name}-{key}")[0].failure.cause for key in ids}
    assert causes == dict.fromkeys(ids, "timed_out")
    assert [slurm.output(ids[key]).count("warned") for key in ("tasks", "exec")] == [1, 1]
    assert "ran out of time" in stack.cli("diagnose", f"{name}-tasks").stdout
    assert stack.cli("advise", "--sbatch", f"{name}-tasks").stdout == "--time=0:02:00\n"


def test_each_of_slurms_signals_reaches_the_job_once(slurm, client, name, run):
    job_id = started(slurm, client, name, f"srun {run} {TASK} ignores", tasks=1)
    for count in range(1, 6):
        slurm.run("scancel", "--signal=USR1", job_id)
        wait_for(lambda count=count: slurm.output(job_id).count("warned") >= count)
        # The launcher handles signals in turn, and so has dealt with that one when this arrives.
        launcher = next(each for each in client.members(client.job(name).id) if each.owner)
        slurm.run("kill", "-TERM", launcher.pid)
        wait_for(lambda count=count: slurm.output(job_id).count("ignored") >= count)
    assert slurm.output(job_id).count("warned") == 5
    slurm.run("kill", "-KILL", launcher.pid)


@pytest.mark.parametrize(
    "asked",
    ["-n1 --mem=3G", "-n2 --mem=3G", "-n2 --mem-per-cpu=1G", "-n1 --gres=gpu:2 --mem-per-gpu=1G"],
)
def test_sbatch_takes_the_advice(stack, slurm, client, name, run, asked):
    script = f"#SBATCH {asked}\nsrun {run} sleep 2"
    slurm.submit(script)
    slurm.wait_until_idle()
    advised = wait_for(lambda: stack.cli("advise", "--sbatch", name, status=None).stdout)
    needed = client.advise(name).memory_bytes
    slurm.submit(script, *advised.split())
    slurm.wait_until_idle()
    granted = ended(client, name, 2)[0].usage[0].requested
    assert needed <= granted.memory_bytes < needed + 4 * MIB


def test_nodes_start_no_services_of_their_own(slurm, run, tmp_path):
    done = slurm.run(
        "srun", "-N2", *run.split(), "echo", "ran", env={"TRIMTAB_HOME": str(tmp_path)}
    )
    assert done.stdout == "ran\nran\n"
    assert "a Slurm job starts none" in done.stderr
    assert list(tmp_path.iterdir()) == []
