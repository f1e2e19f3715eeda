"""A command's two streams reach the reader in the order of its writes, and in whole lines."""

import os
import sys

from trimtab_optimizer.local.keeper import interleaved
from trimtab_optimizer.local.lines import Lines
from trimtab_optimizer.local.process import Launch, started


async def output_of(*words):
    heard = []
    launch = Launch("the command", words, {"PATH": os.defpath}, "/", list(os.sched_getaffinity(0)))
    async with started(launch, heard.append) as process:
        await process.ended.wait()
    assert process.failure() is None
    return b"".join(heard).decode()


async def test_lines_come_in_the_order_of_their_writes_without_any_pause():
    program = "import os\nfor n, s in enumerate('1211222121' * 5): os.write(int(s), b'%d\\n' % n)"
    assert (await output_of(sys.executable, "-Sc", program)).split() == list(map(str, range(50)))


async def test_one_stream_does_not_cut_a_line_of_the_other():
    output = await output_of("sh", "-c", "printf loss=0.; echo careful >&2; echo 35")
    assert sorted(output.split()) == ["careful", "loss=0.35"]


async def test_a_script_without_a_shebang_runs_with_no_signal_blocked(tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"; exec grep SigBlk /proc/self/status')
    script.chmod(0o755)
    assert (await output_of(str(script), "a b")).split("\n")[:2] == ["a b", f"SigBlk:\t{0:016}"]


def test_a_line_takes_the_place_of_the_write_that_ends_it():
    pieces = interleaved({1: b"a\nc\n", 2: b"b\nd\n"}, [1, 1, 2, 1, 1, 2])
    assert pieces == [(1, b"a\n"), (2, b"b\n"), (1, b"c\n"), (2, b"d\n")]


def test_an_unfinished_line_stays_before_a_later_print_of_its_metric():
    heard = []
    output, errors = Lines.pair(heard.append, heard.append)
    errors.add(b"step 9 loss=0.8")
    output.add(b"saving\n")
    output.add(b"loss=0.2")
    output.end()
    errors.end()
    assert heard == [b"saving\n", b"step 9 loss=0.8\n", b"loss=0.2\n"]
