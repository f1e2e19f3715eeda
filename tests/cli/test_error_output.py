"""Keeping the end of a job's error output changes nothing for the job, or for its reader."""

import os
import pty
import signal
import subprocess
import sys
import termios

from tests.support.stack import TRIMTAB


def watched(name, source):
    return (TRIMTAB, "run", "--name", name, "--no-verdict", sys.executable, "-c", source)


def kept(client, name):
    return {each.rank: each.text for each in client.error_output(name)}


def test_a_terminal_is_the_jobs_own_and_gets_the_same_bytes(stack, client, name):
    source = (
        "import ctypes, os, sys\n"
        "print(os.path.sameopenfile(0, 2), sys.stderr.isatty(), os.get_terminal_size(2))\n"
        "sys.stderr.write('\\r10%'); sys.stderr.write('\\r20%\\n'); os.write(2, b'\\xff\\n')\n"
        "ctypes.string_at(0)"
    )

    def on_a_terminal(*command):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (31, 97))
        with stack.spawn(*command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            process.wait()
        os.write(theirs, b"END")
        shown = b""
        while not shown.endswith(b"END"):
            shown += os.read(ours, 4096)
        os.close(ours), os.close(theirs)
        return shown

    shown = on_a_terminal(*watched(name, source))
    assert shown == on_a_terminal(sys.executable, "-c", source)
    assert b"True True os.terminal_size(columns=97, lines=31)" in shown
    assert kept(client, name)[0].startswith("20%\nFatal Python error: Segmentation fault")


def test_one_pipe_for_both_streams_keeps_their_order(stack, client, name):
    source = "import os\nfor n in range(40_000): os.write(1 + n % 2, b'%d\\n' % n)"
    with stack.spawn(*watched(name, source), stderr=subprocess.STDOUT) as run:
        assert run.communicate()[0].split() == [str(n) for n in range(40_000)]
    numbers = list(map(int, kept(client, name)[None].split()))
    assert 1000 < len(numbers) < 20_000
    assert numbers == list(range(40_000 - len(numbers), 40_000))


def test_a_file_is_read_back_from_where_the_run_began(stack, client, name, tmp_path):
    log = tmp_path / "log"
    log.write_text("an earlier run\n")
    source = "import sys\nfor n in range(30_000): print('line', n, file=sys.stderr)"
    with log.open("a") as file, stack.spawn(*watched(name, source), stderr=file) as run:
        run.wait()
    lines = log.read_text().splitlines()
    assert len(lines) == 30_001
    for text in kept(client, name).values():
        assert text.splitlines() == lines[-text.count("\n") :]
    command = (TRIMTAB, "run", "--name", name, "sh", "-c", "echo last words >&2; exit 3")
    with log.open("a") as file, stack.spawn(*command, stderr=file) as run:
        run.wait()
    assert kept(client, name) == {None: "last words\n"}
    assert "Its last words: last words" in client.diagnose(name).findings[0].evidence


def test_a_stopped_launcher_holds_up_no_output(stack, name):
    source = (
        "import os, signal, sys; os.kill(os.getppid(), signal.SIGSTOP)\n"
        "for _ in range(4000): print('x' * 99, file=sys.stderr)"
    )
    with stack.spawn(*watched(name, source), stderr=subprocess.PIPE) as run:
        assert len(run.stderr.read(400_000)) == 400_000
        run.send_signal(signal.SIGCONT)
        assert run.wait() == 0


def test_a_daemon_can_write_after_the_launcher_has_gone(stack, name):
    line = "exec 3<&0; (read word <&3; echo $word >&2) &"
    with stack.spawn(
        TRIMTAB, "run", "--name", name, "sh", "-c", line, stderr=subprocess.PIPE
    ) as run:
        assert run.wait() == 0
        assert run.communicate("late\n")[1] == "late\n"


def test_a_reader_that_has_gone_breaks_the_jobs_pipe(stack, client, name):
    command = (TRIMTAB, "run", "--name", name, "sh", "-c", "while :; do echo >&2; done")
    with stack.spawn(*command, stderr=subprocess.PIPE) as run:
        run.stderr.readline()
        run.stderr.close()
        assert run.wait() == 128 + signal.SIGPIPE
    assert "SIGPIPE" in client.diagnose(name).findings[0].summary


def test_the_fault_handler_is_the_jobs_for_the_asking(stack, client, name):
    source = (
        "import ctypes, faulthandler, os, pickle, sys\n"
        "assert pickle.loads(pickle.dumps((sys.exit, os._exit))) == (sys.exit, os._exit)\n"
        "faulthandler.is_enabled() or faulthandler.enable(); ctypes.string_at(0)"
    )
    assert "Fatal Python error" in stack.cli(*watched(name, source)[1:], status=139).stderr
