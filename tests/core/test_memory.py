"""What counts as a job's memory, and whose an OOM kill is. Real processes, read on cue."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.waiting import wait_for
from trimtab_core import proc
from trimtab_core.usage import oom
from trimtab_core.usage.tree import ProcessTree

MIB = 2**20
# A bare Python, with its page tables, holds less than this.
SLACK = 24 * MIB
PRELUDE = """
import ctypes, mmap, os, signal, socket, sys
SIZE, path = 64 << 20, sys.argv[1]
def pause(): print(flush=True); sys.stdin.readline()
def fill(fd): [os.write(fd, b"x" * (1 << 20)) for _ in range(SIZE >> 20)]; return fd
def touch(memory):
    for at in range(0, len(memory), 4096): memory[at] = 1
    return memory
def scan(memory): sum(memory[at] for at in range(0, len(memory), 4096)); return memory
def private():
    memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE); memory.madvise(mmap.MADV_NOHUGEPAGE)
    return touch(memory)
def mapped(access):
    with open(path, "r+b") as file: return mmap.mmap(file.fileno(), 0, access=access)
def in_child(act):
    if not os.fork(): act(); os._exit(0)
    os.wait()
"""
# Stands for a launcher: it outlives the command, and says what the kernel told it.
PARENT = """
import os, resource, sys
status = os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-Sc", *sys.argv[1:]])
print(status if status >= 0 else 128 - status, resource.getrusage(-1).ru_maxrss << 10, flush=True)
sys.stdin.read()
"""


class Job:
    def __init__(self, process):
        self.process = process
        self.tree = ProcessTree(process.pid, include_root=False)
        process.stdout.readline()
        wait_for(lambda: self.tree.read() and self.tree.pids)

    def go_on(self):
        print(file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def finish(self):
        self.exit_code, peak = map(int, self.go_on().split())
        return self.tree.finish(peak)

    def settle(self, size):
        """Wait until a reading shows `size`. None on the way may be higher."""

        def is_there():
            reading = self.tree.read()
            assert reading.certain_memory_bytes <= reading.memory_bytes < size + SLACK
            return reading.certain_memory_bytes > size

        wait_for(is_there)


@contextmanager
def job(code, path="", **options):
    words = [sys.executable, "-Sc", PARENT, f"{PRELUDE}pause()\n{code}", path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes, **options) as process:
        yield Job(process)


@pytest.fixture
def in_memory():
    path = Path("/dev/shm", f"trimtab-test-{uuid.uuid4().hex}")
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("disk")
    if subprocess.check_output(["stat", "-fc", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is in memory")
    (tmp_path / "data").write_bytes(bytes(128 * MIB))
    return tmp_path / "data"


@pytest.mark.parametrize(
    "use", ["scan(mapped(mmap.ACCESS_READ))", "touch(mapped(mmap.ACCESS_WRITE))"]
)
def test_a_mapped_file_is_not_memory(on_disk, use):
    with on_disk.open() as file:
        os.fsync(file)
    with job(f"held = {use}; pause()", on_disk) as running:
        running.go_on()
        assert running.tree.read().memory_bytes < SLACK
        assert running.finish().memory_bytes < SLACK


@pytest.mark.parametrize("then", ["pause()", "pass"])
@pytest.mark.parametrize(
    ("use", "size"), [("scan(mapped(mmap.ACCESS_READ))", 0), ("private()", 64)]
)
def test_a_peak_between_readings_counts_unless_it_was_a_file(on_disk, use, size, then):
    with job(f"{use}.close(); {then}", on_disk) as running:
        reading = running.finish() if then == "pass" else running.go_on() and running.tree.read()
    assert (size - 2) * MIB < reading.certain_memory_bytes < size * MIB + SLACK


def test_a_peak_in_the_middle_of_a_reading_counts(monkeypatch):
    with job("private().close(); pause()") as running:
        (pid,) = running.tree.pids

        def read_after_the_peak(path, read=proc.read):
            if path == f"/proc/{pid}/status":
                monkeypatch.undo()
                running.go_on()
            return read(path)

        monkeypatch.setattr(proc, "read", read_after_the_peak)
        assert 62 * MIB < running.tree.read().certain_memory_bytes < 64 * MIB + SLACK


def test_a_last_peak_counts_when_a_reading_finds_the_process_a_zombie():
    with job("private().close()") as running:
        (pid,), parent = running.tree.pids, running.process
        parent.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, parent.pid, os.WSTOPPED)
        try:
            print(file=parent.stdin, flush=True)
            wait_for(lambda: proc.read_process(pid).is_zombie)
            running.tree.read()
        finally:
            parent.send_signal(signal.SIGCONT)
        assert 62 * MIB < running.finish().certain_memory_bytes < 64 * MIB + SLACK


@pytest.mark.alone
@pytest.mark.parametrize(
    "code",
    [
        "fill(os.memfd_create('held'))",
        "fill(os.open(path, os.O_CREAT | os.O_RDWR)); os.unlink(path)",
        "in_child(lambda: fill(os.open(path, os.O_CREAT | os.O_RDWR)))",
        "fill(os.open(path, os.O_CREAT | os.O_RDWR)); held = touch(mapped(mmap.ACCESS_WRITE))",
        "held = mmap.mmap(-1, SIZE); in_child(lambda: touch(held))",
        "a, b = socket.socketpair()\n"
        "in_child(lambda: socket.send_fds(a, [b'x'], [fill(os.memfd_create('sent'))]))",
    ],
    ids=["memfd", "unlinked", "closed", "open and mapped", "only mapped", "in flight"],
)
def test_shared_memory_counts_once_however_it_is_held(in_memory, code):
    with job(f"{code}\npause()", in_memory) as running:
        running.go_on()
        running.settle(60 * MIB)


@pytest.mark.parametrize("is_older", [True, False])
def test_a_neighbours_shared_memory_does_not_count_even_if_mapped(in_memory, is_older):
    code = "fd = os.open(path, os.O_RDONLY); held = scan(mmap.mmap(fd, 0, prot=mmap.PROT_READ))"
    if is_older:
        in_memory.write_bytes(bytes(64 * MIB))
        code = "held = touch(mapped(mmap.ACCESS_WRITE))"
        # A process's start is known only to a hundredth of a second.
        subprocess.run([sys.executable, "-c", "import asyncio"], check=True)
    with job(f"{code}; pause()", in_memory) as running:
        if not is_older:
            in_memory.write_bytes(bytes(64 * MIB))
        running.go_on()
        # Unlike `read`, it always takes a close look.
        assert running.tree.finish(0).memory_bytes < SLACK


def test_a_page_that_a_fork_copies_counts_again():
    code = """
held = private(); told, tell = os.pipe()
if not os.fork(): os.read(told, 1); touch(held); pause(); os._exit(0)
pause(); os.write(tell, b"x"); os.wait()"""
    with job(code) as running:
        running.go_on()
        wait_for(lambda: running.tree.read() and len(running.tree.pids) == 2)
        running.settle(64 * MIB)
        running.go_on()
        running.settle(128 * MIB)


@pytest.fixture(params=["with the kernel's log", "without"])
def enter_cgroup(request, monkeypatch):
    """Moves the caller into a memory cgroup of 100 MiB, which the tree takes for its own."""
    try:
        parent = oom.cgroup_files("memory.stat", "memory.stat")[0].parent
        (folder := parent / f"trimtab-test-{uuid.uuid4().hex}").mkdir()
    except (OSError, IndexError) as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")

    def files(*names):
        return [folder / name for name in names if (folder / name).exists()]

    if not (limits := files("memory.limit_in_bytes", "memory.max")):
        folder.rmdir()
        pytest.skip("the memory controller is not passed down")
    limits[0].write_text(str(100 * MIB))
    for file in files("memory.swappiness", "memory.swap.max"):
        file.write_text("0")
    monkeypatch.setattr(oom, "cgroup_files", files)
    if request.param == "without":
        monkeypatch.setattr(oom, "_logged_victims", lambda _: [])
    yield lambda: (folder / "cgroup.procs").write_text("0")
    wait_for(lambda: not folder.rmdir(), ignoring=OSError)


HOG = "b'x' * (300 << 20)"


@pytest.mark.parametrize("code", [HOG, f"in_child(lambda: {HOG}); sys.exit(1)"])
def test_the_kill_of_a_jobs_own_process_is_seen(enter_cgroup, code):
    with job(code, preexec_fn=enter_cgroup) as running:
        running.finish()
    assert running.tree.ran_out_of_memory(running.exit_code)


@pytest.mark.parametrize(
    ("end", "is_read_between"),
    [("sys.exit(1)", False), ("sys.exit(1)", True), ("os.kill(os.getpid(), 9)", True)],
)
def test_a_job_that_fails_after_a_neighbours_kill_is_not_its_victim(
    enter_cgroup, end, is_read_between
):
    hog = f"open('/proc/self/oom_score_adj', 'w').write('1000'); {HOG}"
    with job(f"held = private(); pause(); {end}", preexec_fn=enter_cgroup) as running:
        running.go_on()
        running.tree.read()
        kills = proc.read_machine().oom_kills
        subprocess.run([sys.executable, "-Sc", hog], preexec_fn=enter_cgroup, check=False)
        assert proc.read_machine().oom_kills > kills
        if is_read_between:
            running.tree.read()
        running.finish()
    assert running.exit_code
    assert not running.tree.ran_out_of_memory(running.exit_code)
