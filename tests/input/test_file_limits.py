"""Files past a limit are refused with the limit, by a process that has little memory."""

import gzip
import json
import sys
import zlib

import pytest

from tests.support import ROOT
from tests.support.stack import Shell, free_port
from trimtab._client import capture
from trimtab.errors import InvalidInputError
from trimtab_analysis import read_trace
from trimtab_analysis.files import recording
from trimtab_optimizer.controller.sources import read_objects

MIB = 2**20
HEADER = b"optype,rank,step,start_ts,duration\n"
MARKER = b'{"Flag": 2, "Timestamp": 1, "Id": 1}\n'
ALIASES = b"a0: &a0 [x, x]\n" + b"".join(
    b"a%d: &a%d [*a%d, *a%d]\n" % (n, n, n - 1, n - 1) for n in range(1, 40)
)
# Each anchor is shallow, and holds the one before.
CHAIN = b"a0: &a0 x\n" + b"".join(b"a%d: &a%d [[[*a%d]]]\n" % (n, n, n - 1) for n in range(1, 99))


def bomb(start, repeated, mebibytes):
    member = gzip.compress(repeated * (MIB // len(repeated)))
    return gzip.compress(start) + member * mebibytes


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Gives what a command with little memory says as it refuses its input."""

    def refusal(*arguments):
        print(json.dumps([*map(str, arguments)]), file=server.stdin, flush=True)
        status, errors = json.loads(server.stdout.readline())
        assert status == 2, errors
        return errors

    shell = Shell(TRIMTAB_HOME=str(tmp_path_factory.mktemp("home")), OPENBLAS_NUM_THREADS="1")
    with shell.spawn(sys.executable, "-m", "tests.input.capped", cwd=ROOT) as server:
        yield refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "repeated", "mebibytes", "message"),
    [
        (b'{"traceEvents": [', b" ", 2000, "over 256 MiB or 2,000,000 values with no event"),
        (b'{"traceEvents": [', b"{},", 500, "2,000,000 values with no event"),
        (HEADER, b"\n", 900, "over 5,000,000 lines; keep fewer steps"),
        (HEADER, b"x", 100, "line 2: the row is over 65,536 characters"),
        (HEADER, b"," * 5000 + b'"\n"', 200, "the row is over 65,536 characters"),
        (MARKER, b" ", 2000, "over 256 MiB of text; keep its end"),
        (MARKER, MARKER, 200, "over 2,000,000 lines"),
    ],
    ids=["spaces", "objects", "blank rows", "long line", "long row", "long marker", "markers"],
)
def test_a_gzipped_trace_is_measured_unpacked(
    capped, tmp_path, start, repeated, mebibytes, message
):
    (file := tmp_path / "trace.gz").write_bytes(bomb(start, repeated, mebibytes))
    assert message in capped("diagnose", "--file", file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("plan", "-f"), "over 1 MiB; split it"),
        (("parse", "--parser", "fio"), "over 256 MiB; pass its end"),
        (("load", f"http://127.0.0.1:{free_port()}", "--body-file"), "over 64 MiB"),
    ],
    ids=["manifest", "log", "body"],
)
def test_a_huge_file_is_not_read_whole(capped, tmp_path, arguments, message):
    with (file := tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(2**34)
    assert message in capped(*arguments, file)


TEMPLATE = b"""\
apiVersion: cpe.cogadvisor.io/v1
kind: Benchmark
metadata: {name: b}
spec: {benchmarkOperator: {name: none}, benchmarkSpec: '%s'}
"""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIASES, "too large once its aliases are expanded"),
        (CHAIN, "nested more than 50 deep"),
        (b"a:\n" + b"- " * 400_000, "nested more than 50 deep"),
        (b'{"a":' * 100_000, "nested more than 50 deep"),
        (TEMPLATE % (b"{{if 1}}" * 5000), "nested"),
        (TEMPLATE % (b"{{" + b"(" * 50_000 + b"}}"), "nested"),
        (TEMPLATE % b'{{define "t"}}{{template "t"}}{{end}}{{template "t"}}', "deep"),
        (TEMPLATE % b'{{$a := "xx"}}{{range 99}}{{$a = print $a $a}}{{end}}', "262,144"),
        (TEMPLATE % b"{{range 9999999999}}{{end}}", "steps"),
    ],
    ids=["aliases", "chain", "YAML", "JSON", "actions", "brackets", "recursion", "text", "loop"],
)
def test_a_small_manifest_cannot_grow_without_bound(capped, tmp_path, content, message):
    (file := tmp_path / "manifest").write_bytes(content)
    assert message in capped("plan", "-f", file)


@pytest.mark.parametrize(
    ("content", "message"),
    [(ALIASES, "aliases"), (b"- " * 500_000, "nested"), (b"&a [*a]", "nested"), (CHAIN, "nested")],
    ids=["aliases", "depth", "cycle", "chain"],
)
def test_an_operators_file_has_limits_too(content, message):
    with pytest.raises(InvalidInputError, match=f"^crds.yaml: .*{message}"):
        read_objects(content, "crds.yaml")


def test_many_files_together_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_SPANS", 2)
    event = '{"ph": "X", "name": "ProfilerStep#1", "ts": 0, "dur": 5}'
    for rank in range(3):
        (tmp_path / f"rank{rank}.json").write_text(f'{{"traceEvents": [{event}]}}')
    with pytest.raises(InvalidInputError, match="over 2 spans; give fewer steps or fewer ranks"):
        read_trace([tmp_path])


def test_a_capture_is_unpacked_only_up_to_its_limit(tmp_path, monkeypatch):
    def unpack(data):
        unpacking = capture._Unpacking(tmp_path / "trace")
        problem = unpacking.add(data[:9], is_last=False) or unpacking.add(data[9:], is_last=True)
        return problem, unpacking.file.stat().st_size

    monkeypatch.setattr(capture, "MAX_CAPTURE_BYTES", 3 * MIB)
    whole = zlib.compress(bytes(3 * MIB), wbits=31)
    assert unpack(whole) == ("", 3 * MIB)
    assert unpack(zlib.compress(bytes(50 * MIB), wbits=31)) == (capture.CAPTURE_TOO_LARGE, 4 * MIB)
    assert "cut short" in unpack(whole[:-20])[0]
    assert "damaged" in unpack(b"no gzip at all")[0]
