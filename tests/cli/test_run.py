"""`trimtab run` with programs that know nothing of Trimtab."""

import os
import pty
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.stack import TRIMTAB, Stack, has_ended
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

MIB = 2**20
# The command starts before its run is recorded, and its first usage comes later still.
NOT_YET = (NotFoundError, ValueError)


def python(source):
    return ("--", sys.executable, "-c", source)


def usage(client, name):
    (role,) = client.job(name).run.usage
    return role


def test_input_output_and_status_pass_through(stack, client, name):
    script = 'cat; echo "$1" >&2; exit 3'
    done = stack.cli(
        "run", "--name", name, "--", "sh", "-c", script, "sh", "--json", input="in", status=3
    )
    assert (done.stdout, done.stderr) == ("in", "--json\n")
    (listed,) = (job for job in stack.json("jobs") if job["name"] == name)
    assert (listed["state"], listed["run"]["exit_code"]) == ("failed", 3)
    assert listed["id"] == client.job(name).id


def test_a_missing_program_is_127_as_in_a_shell(stack, name):
    assert "cannot run" in stack.cli("run", "--name", name, "--", "no-such", status=127).stderr


@pytest.mark.parametrize(
    ("sent", "status"),
    [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT), (signal.SIGUSR1, 9)],
)
def test_signals_pass_through(stack, client, name, sent, status):
    program = python(
        "import os, signal, sys; signal.signal(signal.SIGUSR1, lambda *_: os._exit(9));"
        "signal.signal(signal.SIGINT, signal.SIG_DFL); print(flush=True); sys.stdin.read()"
    )
    with stack.spawn(TRIMTAB, "run", "--name", name, *program) as launcher:
        launcher.stdout.readline()
        wait_for(lambda: client.job(name).state == "running", ignoring=NotFoundError)
        launcher.send_signal(sent)
        assert launcher.wait() == status
    assert client.job(name).state == "failed"


def test_every_signal_that_a_job_can_handle_reaches_it(stack, name):
    named = "XCPU XFSZ PIPE ABRT SEGV PWR URG VTALRM PROF IO RTMIN RTMAX"
    numbers = [int(getattr(signal, f"SIG{each}")) for each in named.split()] + [signal.SIGRTMIN + 3]
    program = python(
        f"import signal; signal.pthread_sigmask(signal.SIG_BLOCK, {numbers}); print(flush=True)\n"
        f"for _ in {numbers}: print(int(signal.sigwait({numbers})), flush=True)"
    )
    with stack.spawn(TRIMTAB, "run", "--name", name, *program) as launcher:
        launcher.stdout.readline()
        for number in numbers:
            launcher.send_signal(number)
            assert launcher.stdout.readline() == f"{number}\n"
        assert launcher.wait() == 0


def test_suspending_the_launcher_suspends_the_job(stack, name):
    command = [TRIMTAB, "run", "--name", name, "sh", "-c", "echo $$; exec cat"]
    # A group of its own in our session, since an orphaned group ignores SIGTSTP.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=stack.environment, process_group=0, **pipes) as launcher:
        both = [psutil.Process(launcher.pid), psutil.Process(int(launcher.stdout.readline()))]
        for send in (os.kill, os.killpg):
            send(launcher.pid, signal.SIGTSTP)
            wait_for(lambda: all(each.status() == "stopped" for each in both))
            send(launcher.pid, signal.SIGCONT)
            wait_for(lambda: all(each.status() != "stopped" for each in both))
        assert launcher.communicate(b"on")[0] == b"on"
    assert launcher.returncode == 0


def test_a_script_with_no_shebang_runs_as_under_env(stack, name, tmp_path):
    script = tmp_path / "plain"
    script.write_text('echo "$1"; exit 4\n')
    script.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert stack.cli("run", "--name", name, "plain", "a b", env=env, status=4).stdout == "a b\n"
    script.chmod(0o644)
    stack.cli("run", "--name", name, script, status=126)


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_standard_error_that_takes_nothing_stops_nothing(stack, client, name, redirection):
    line = f'"$0" run --name {name} --sized -- sh -c "echo ran; exit 3" {redirection}'
    with stack.spawn("sh", "-c", line, TRIMTAB) as shell:
        assert (shell.communicate()[0], shell.returncode) == ("ran\n", 3)
    assert client.job(name).run.exit_code == 3


def test_a_fault_in_measuring_does_not_end_the_job(stack, name):
    launcher = (
        "from trimtab_core.usage import tree; from trimtab_cli.__main__ import main\n"
        "tree.ProcessTree.read = lambda *_: 1 / 0; main()"
    )
    command = (sys.executable, "-c", launcher, "run", "--name", name, "sh", "-c", "cat; exit 3")
    with stack.spawn(*command, stderr=subprocess.PIPE) as run:
        assert "cannot measure the job" in run.stderr.readline()
        assert (run.communicate("alive")[0], run.returncode) == ("alive", 3)


def test_advice_from_a_small_run_does_not_kill_a_large_one(stack, client, name):
    program = python("import os; held = b'x' * (int(os.environ['MIB']) << 20); input()")

    def run_until_measured(mib):
        command = (TRIMTAB, "run", "--name", name, "--sized", *program)
        with stack.spawn(*command, env={"MIB": str(mib)}) as run:
            wait_for(lambda: usage(client, name).memory_peak_bytes > mib * MIB, ignoring=NOT_YET)
            run.communicate("\n")
        return run.returncode

    run_until_measured(1)
    advised = wait_for(lambda: client.advise(name).memory_bytes)
    assert advised < 400 * MIB
    assert run_until_measured(500) == 0
    assert usage(client, name).requested.memory_bytes == advised


def test_a_frozen_collector_holds_neither_the_start_nor_the_end(stack, client, name):
    def start(job):
        command = (TRIMTAB, "run", "--name", job, "sh", "-c", "echo; cat; exit 3")
        run = alive.enter_context(stack.spawn(*command, stderr=subprocess.PIPE))
        run.stdout.readline()
        return run

    with ExitStack() as alive:
        patient, terminated = start(name), start(f"{name}-2")
        wait_for(lambda: client.job(name) and client.job(f"{name}-2"), ignoring=NotFoundError)
        with stack.frozen("metrics-collector"):
            late = start(f"{name}-3")
            for run in (patient, terminated, late):
                run.stdin.close()
            wait_for(lambda: not psutil.Process(terminated.pid).children())
            terminated.terminate()
            for run in (terminated, patient, late):
                assert (run.wait(), "not recorded" in run.stderr.read()) == (3, True)


def test_runs_in_one_slurm_job_stay_apart_until_it_is_requeued(stack, client, name, tmp_path):
    batch = {"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "TMPDIR": str(tmp_path)}
    stack.cli("run", "--name", name, "--", "false", env=batch, status=1)
    stack.cli("run", "--name", name, "--", "false", env=batch, status=1)
    stack.cli("run", "--name", name, "--", "true", env=batch | {"SLURM_RESTART_COUNT": "1"})
    runs = sorted((run.attempt, run.state) for run in client.runs(name))
    assert runs == [(1, "failed"), (2, "succeeded")]


def test_ctrl_c_at_a_terminal_reaches_the_command_once(stack, name):
    program = python(
        "import signal; both = {signal.SIGINT, signal.SIGUSR1};"
        "signal.pthread_sigmask(signal.SIG_BLOCK, both); print(input(), flush=True)\n"
        "for _ in 'ab': print(signal.Signals(signal.sigwait(both)).name, flush=True)"
    )
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "preexec_fn": lambda: os.close(os.open(os.ttyname(0), os.O_RDWR))}
    with stack.spawn(TRIMTAB, "run", "--name", name, *program, **terminal) as launcher:
        os.write(ours, b"typed\n")
        assert launcher.stdout.readline() == "typed\n"
        os.write(ours, b"\x03")
        assert launcher.stdout.readline() == "SIGINT\n"
        # The launcher handles its signals in order, so a second SIGINT would come before this.
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.stdout.readline() == "SIGUSR1\n"
        assert launcher.wait() == 0
    os.close(ours)
    os.close(theirs)


def test_the_command_does_not_outlive_a_killed_launcher(stack, name):
    with stack.spawn(TRIMTAB, "run", "--name", name, "sh", "-c", "echo $$; exec sleep 600") as run:
        pid = int(run.stdout.readline())
        run.kill()
        wait_for(lambda: has_ended(pid))


def test_the_whole_tree_is_measured_orphans_included(stack, client, name, tmp_path):
    worker = tmp_path / "worker.py"
    worker.write_text(
        "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 1: pass\n"
        "print(flush=True)\ninput()\n"
    )
    script = f"exec 3<&0; ({sys.executable} {worker} <&3 &); {sys.executable} {worker}"
    with stack.spawn(TRIMTAB, "run", "--name", name, "--cpu", "500m", "sh", "-c", script) as run:
        run.stdout.readline(), run.stdout.readline()
        wait_for(lambda: usage(client, name).memory_peak_bytes > 200 * MIB, ignoring=NOT_YET)
        run.communicate("")
    used = usage(client, name)
    assert 200 * MIB < used.memory_peak_bytes < 260 * MIB
    assert 1.9 < used.cpu_mean_cores * used.seconds < 2.6
    assert used.requested.cpu_cores == 0.5


def test_pages_that_forked_workers_share_count_once(stack, client, name):
    program = python(
        "import os, sys; held = b'x' * (200 << 20); os.fork(); os.fork();"
        "print(flush=True); sys.stdin.read()"
    )
    with stack.spawn(TRIMTAB, "run", "--name", name, "--memory", "400Mi", *program) as run:
        for _ in range(4):
            run.stdout.readline()
        before = wait_for(lambda: usage(client, name).seconds, ignoring=NOT_YET)
        wait_for(lambda: usage(client, name).seconds > before + 1)
        assert 200 * MIB < usage(client, name).memory_peak_bytes < 260 * MIB
        run.communicate("")
    assert run.returncode == 0


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_peak_between_two_samples_is_seen(stack, client, name, in_a_child):
    """The program stops its launcher for the length of the peak, so that no sample can see it."""
    # A little over the lower bound, since a peak that no reading saw is estimated from page faults.
    peak = "b'x' * (304 << 20)"
    if in_a_child:
        peak = f'subprocess.run([sys.executable, "-c", "{peak}"])'
    program = python(
        "import os, signal, subprocess, sys; os.kill(os.getppid(), signal.SIGSTOP);"
        f"{peak}; os.kill(os.getppid(), signal.SIGCONT)"
    )
    # The kernel counts this in the peak of each process that we start.
    ballast = b"x" * (400 * MIB)
    stack.cli("run", "--name", name, *program)
    del ballast
    assert 300 * MIB < usage(client, name).memory_peak_bytes < 340 * MIB


def test_a_tiny_program_is_not_charged_for_its_launcher(stack, client, name):
    stack.cli("run", "--name", name, "--", "sleep", "0.3")
    assert usage(client, name).memory_peak_bytes < 8 * MIB


def test_going_over_the_memory_given_is_an_oom_kill(stack, client, name):
    hog = python("import time; held = b'x' * (300 << 20); time.sleep(600)")
    done = stack.cli("run", "--name", name, "--memory", "100Mi", *hog, status=137)
    assert "over its --memory of 100 MiB" in done.stderr
    assert client.job(name).state == "oom_killed"
    assert usage(client, name).requested.memory_bytes == 100 * MIB


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 200 MiB inside our own, where the machine lets us make one."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in own
    parent = f"/sys/fs/cgroup/memory{own['memory']}" if is_v1 else f"/sys/fs/cgroup{own['']}"
    folder = Path(parent, f"trimtab-test-{uuid.uuid4().hex}")
    try:
        folder.mkdir()
        (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(200 * MIB))
        with suppress(OSError):
            (folder / ("memory.swappiness" if is_v1 else "memory.swap.max")).write_text("0")
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    else:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def test_the_kernels_oom_kill_is_told_from_any_other_kill(stack, client, name, small_cgroup):
    def enter():
        (small_cgroup / "cgroup.procs").write_text("0")

    hog = f"{sys.executable} -c 'b\"x\" * (400 << 20)' || exit 1"
    done = stack.cli("run", "--name", name, "--", "sh", "-c", hog, preexec_fn=enter, status=1)
    assert "lack of memory" in done.stderr
    assert client.job(name).state == "oom_killed"
    stack.cli("run", "--name", name, "--", "sh", "-c", "kill -9 $$", preexec_fn=enter, status=137)
    assert client.job(name).state == "failed"


def test_the_command_runs_when_the_services_cannot_be_reached(tmp_path):
    # Bound and not listening, so that it refuses us and no other test can take the port.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        elsewhere = Stack(tmp_path, TRIMTAB_COLLECTOR_ADDR=f"127.0.0.1:{closed.getsockname()[1]}")
        done = elsewhere.cli("run", "--name", "a/b", "--", "sh", "-c", "echo ran; exit 5", status=5)
    assert done.stdout == "ran\n"
    assert "not recorded" in done.stderr


def test_a_run_that_starts_during_an_outage_is_recorded_afterwards(stack, client, name):
    command = (TRIMTAB, "run", "--name", name, "sh", "-c", "echo; cat")
    with ExitStack() as cleanup:
        with stack.without("metrics-collector"):
            run = cleanup.enter_context(stack.spawn(*command, stderr=subprocess.DEVNULL))
            run.stdout.readline()
        run.communicate("")
    assert client.job(name).state == "succeeded"


def test_a_restart_is_the_next_attempt_and_another_job_cannot_take_the_id(stack, client, name):
    same_id = {"TRIMTAB_RUN_ID": name}
    stack.cli("run", "--name", name, "--", "false", env=same_id, status=1)
    stack.cli("run", "--name", name, "--", "true", env=same_id)
    stack.cli("run", "--name", f"{name}-other", "--", "true", env=same_id)
    (run,) = client.runs(name)
    assert (run.id, run.attempt, run.state) == (name, 2, "succeeded")
    assert client.job(f"{name}-other").id != name


def test_odd_names_and_arguments_are_kept_as_text(stack, client):
    name = f"téam.*/[bold]a b>$x {uuid.uuid4().hex[:6]}"
    stack.cli("run", "--name", name, "--", "true", os.fsdecode(b"\xff"))
    assert name in stack.cli("jobs").stdout
    events = wait_for(lambda: list(client.events(since_seconds=600, follow=False, subject=name)))
    assert {event["subject"] for event in events} == {name}
    stack.cli("delete", "job", name)
    assert name not in stack.cli("jobs").stdout


@pytest.mark.parametrize("flags", [("--name", "a/b/c"), ("--name", "a", "--memory", "4")])
def test_bad_input_is_refused_before_the_command_runs(stack, flags):
    done = stack.cli("run", *flags, "--", "echo", "ran", status=2)
    assert (done.stdout, flags[-2] in done.stderr) == ("", True)


def test_a_signal_to_the_whole_group_arrives_once(stack, name):
    program = python(
        "import signal; both = {signal.SIGTERM, signal.SIGWINCH};"
        "signal.pthread_sigmask(signal.SIG_BLOCK, both); print(flush=True)\n"
        "while True: print(signal.Signals(signal.sigwait(both)).name, flush=True)"
    )
    with stack.spawn(TRIMTAB, "run", "--name", name, *program) as launcher:
        launcher.stdout.readline()
        for _ in range(2):
            # Stopped, so that the command has taken its own signal before a second could come.
            launcher.send_signal(signal.SIGSTOP)
            os.killpg(launcher.pid, signal.SIGTERM)
            assert launcher.stdout.readline() == "SIGTERM\n"
            launcher.send_signal(signal.SIGCONT)
            launcher.send_signal(signal.SIGWINCH)
            assert launcher.stdout.readline() == "SIGWINCH\n"
        launcher.send_signal(signal.SIGTERM)
        assert launcher.stdout.readline() == "SIGTERM\n"


def test_a_mapping_that_several_workers_read_counts_once(stack, client, name):
    program = python(
        "import mmap, os, sys; shared = mmap.mmap(-1, 200 << 20)\n"
        "for page in range(0, len(shared), 4096): shared[page] = 1\n"
        "os.fork(); os.fork(); print(flush=True); os.read(0, 1)\n"
        "shared.find(b'absent', 0); print(flush=True); os.read(0, 1)"
    )
    with stack.spawn(TRIMTAB, "run", "--name", name, "--memory", "500Mi", *program) as run:
        for go_on in ("....", ""):
            assert [run.stdout.readline() for _ in range(4)] == ["\n"] * 4
            seconds = wait_for(lambda: usage(client, name).seconds, ignoring=NOT_YET)
            wait_for(lambda seconds=seconds: usage(client, name).seconds > seconds + 1)
            print(go_on, end="", file=run.stdin, flush=True)
        assert 200 * MIB < usage(client, name).memory_peak_bytes < 350 * MIB
        run.communicate("")
    assert run.returncode == 0
