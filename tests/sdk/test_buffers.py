"""The backlog's bound, and the files on disk."""

import json

from trimtab.probe.recorder import Recorder
from trimtab.probe.spans import DATA_LOADER, FORWARD, MAX_UNDRAINED, STEP, Label, Span
from trimtab.uplink.backlog import Backlog
from trimtab.uplink.markers import MarkerFiles
from trimtab_collector.jobs.validation import check_report
from trimtab_protos.native.collector import ReportRequest


def test_the_backlog_drops_the_oldest_counts_them_and_keeps_steps_apart():
    backlog = Backlog(max_steps=100, max_spans=15_000)
    backlog.add([(n, n * 10, 5, 0) for n in range(50)], [(STEP, 0, 0, 1, 7)] * 5000)
    backlog.add([], [(FORWARD, n, n, 1, 7) for n in range(15_000)])
    first, second = ReportRequest(), ReportRequest()
    assert backlog.fill(first, dropped_elsewhere=1)
    assert not backlog.fill(second, dropped_elsewhere=1)
    check_report(first)
    assert list(first.batch.steps.number) == list(range(50))
    assert [*first.batch.spans.step, *second.batch.spans.step] == list(range(15_000))
    assert [label.name for label in first.batch.spans.labels] == ["forward"]
    counters = second.counters
    assert (counters.steps, counters.spans, counters.dropped) == (50, 15_000, 5001)


def test_the_recorder_is_bounded_when_nothing_drains_it():
    stuck = Recorder()
    for _ in range(MAX_UNDRAINED + 3):
        with Span(stuck, FORWARD):
            pass
    assert (len(stuck.spans), stuck.dropped) == (MAX_UNDRAINED, 3)


def test_markers_are_in_the_contracts_format(tmp_path):
    collective = Label("CommunicationOperator", 'all "reduce"', True, "0", "float32", 64)
    spans = [(label, 7, 100, 20, 55) for label in (STEP, DATA_LOADER, collective)]
    MarkerFiles(tmp_path, 3, 2**30).write("../run", spans, clock_offset_ns=1000)
    (file,) = (tmp_path / "%2E%2E%2Frun" / "3").iterdir()
    assert file.name.isdecimal()
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(m["Flag"], m["SourceKind"], m["Timestamp"], m["Domain"]) for m in lines] == [
        *((16, 0, 1100, "default"), (32, 0, 1120, "default")),
        *((2, 0, 1100, "default"), (4, 0, 1120, "default")),
        *((16, 1, 1100, "communication"), (32, 1, 1120, "communication")),
    ]
    starts, ends = lines[::2], lines[1::2]
    assert [m["Id"] for m in starts] == [m["Id"] for m in ends] == sorted({m["Id"] for m in lines})
    assert [m["Name"] for m in (*starts[:2], *ends)] == ["step 7", "dataloader", "", "", ""]
    assert json.loads(starts[2]["Name"]) == {
        "opName": 'all "reduce"',
        "groupName": "0",
        "dataType": "float32",
        "count": "64",
        "streamId": "0",
    }
    assert {(m["Kind"], m["MsptiObjectId"]["Pt"]["ThreadId"]) for m in lines} == {(1, 55)}


def test_no_marker_files_are_written_unasked(tmp_path):
    assert MarkerFiles.of_rank(0, 1, {}, tmp_path) is None
    MarkerFiles.of_rank(0, 1, {"TRIMTAB_TRACE_DIR": "here"}, tmp_path).write(
        "run", [(STEP, 1, 0, 1, 1)], 0
    )
    assert len(list(tmp_path.glob("here/run/0/*"))) == 1


def test_files_rotate_and_a_run_makes_room_only_among_its_own(tmp_path):
    cap = 2 * 2**20
    unrelated = tmp_path / "new/1/1600000000"
    unrelated.parent.mkdir(parents=True)
    unrelated.write_text("the user's own")
    for run in ("old", "new"):
        files = MarkerFiles(tmp_path, 0, cap)
        for step in range(20):
            files.write(run, [(STEP, step, 0, 1, 1)] * 500, 0)
            assert sum(file.stat().st_size for file in tmp_path.glob(f"{run}/*/*")) <= cap
    for run in ("old", "new"):
        kept = sorted((tmp_path / run / "0").iterdir())
        assert len(kept) > 5
        assert '"step 0"' not in kept[0].read_text()
        assert '"step 19"' in kept[-1].read_text()
    assert unrelated.exists()
