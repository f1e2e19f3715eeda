"""A command's two streams reach the reader in the order of its writes, and in whole lines."""

import os
import sys

import pytest

from trimtab_optimizer.runners.local.process import Launch, started
from trimtab_optimizer.runners.local.shim.output import interleaved
from trimtab_optimizer.runners.machine.lines import Streams


async def output_of(*words):
    heard = []
    launch = Launch("the command", words, {"PATH": os.defpath}, "/", list(os.sched_getaffinity(0)))
    async with started(launch, heard.append) as process:
        await process.ended.wait()
    assert process.failure() is None
    return b"".join(heard).decode()


async def test_lines_come_in_the_order_of_their_writes_without_any_pause():
    program = "import os\nfor n, s in enumerate('1211222121' * 5): os.write(int(s), b'%d\\n' % n)"
    outputs = [await output_of(sys.executable, "-Sc", program) for _ in range(5)]
    in_order = list(map(str, range(50)))
    assert all(sorted(output.split(), key=int) == in_order for output in outputs)
    # Linux signals a write after its bytes can be read, so a busy machine can rarely swap two.
    assert sum(output.split() == in_order for output in outputs) >= 3


async def test_one_stream_does_not_cut_a_line_of_the_other():
    output = await output_of("sh", "-c", "printf loss=0.; echo careful >&2; echo 35")
    assert sorted(output.split()) == ["careful", "loss=0.35"]


async def test_a_script_without_a_shebang_runs_with_no_signal_blocked(tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"; exec grep SigBlk /proc/self/status')
    script.chmod(0o755)
    assert (await output_of(str(script), "a b")).split("\n")[:2] == ["a b", f"SigBlk:\t{0:016}"]


@pytest.mark.parametrize(
    ("writes", "turns"),
    [
        ("112112", ["a", "B", "c", "D"]),
        # Python's print takes two writes, and its logging one.
        ("2121122", ["A", "b", "C", "d", "E"]),
        ("111111211", ["abc", "D", "e"]),
        ("1121111", ["a", "B", "cd"]),
        ("121", ["abc", "D", "e"]),
    ],
)
def test_each_turn_of_a_stream_gets_its_own_lines(writes, turns):
    pieces = [(1 + turn.isupper(), "".join(f"{c}\n" for c in turn).encode()) for turn in turns]
    output = {pipe: b"".join(data for each, data in pieces if each == pipe) for pipe in (1, 2)}
    assert interleaved(output, list(map(int, writes))) == pieces


def test_an_unfinished_line_stays_before_a_later_print_of_its_metric():
    heard = []
    streams = Streams(heard.append)
    output, errors = streams.output, streams.errors
    errors.add(b"step 9 loss=0.8")
    output.add(b"saving\n")
    output.add(b"loss=0.2")
    output.end()
    errors.end()
    assert heard == [b"saving\n", b"step 9 loss=0.8\n", b"loss=0.2\n"]
