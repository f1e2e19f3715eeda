"""Findings from tables of a pipeline's operations, and the reading of those tables."""

import gzip
import random
from dataclasses import replace

import pytest

from tests.analysis.pipeline import COLUMNS, Pipeline, write
from trimtab.errors import InvalidInputError
from trimtab_analysis import analyse, read_trace
from trimtab_analysis.files import tables

SHAPES = {
    "one forward, one backward": Pipeline(),
    "interleaved": Pipeline(chunks=2),
    "clocks that disagree": Pipeline(clock_error=0.5),
}
# Each has its change, its finding, and the change that would be its cure.
FAULTS = {
    "slow rank": ({"slow": {7: 1.3}}, ("slow_rank", [7], None), {}),
    "slow machine": (
        {"slow": {3: 2, 4: 2}, "replicas": 4},
        ("slow_rank", [3, 4], None),
        {"replicas": 4},
    ),
    "heavy stage": (
        {"heavy": {1: 1.6}},
        ("stage_imbalance", [], 1),
        {"heavy": dict.fromkeys(range(4), 1.15)},
    ),
    "long sequences": ({"uneven": 0.35}, ("workload_imbalance", [], None), {}),
    "one loader": ({"loaders": {0: 0.002, 1: 0.2, 2: 0.002}}, ("data_loader", [1], None), {}),
    "all loaders": (
        {"loaders": dict.fromkeys(range(3), 0.2)},
        ("data_loader", [0, 1, 2], None),
        {},
    ),
    "checkpoints": (
        {"checkpoints": {2: 4, 5: 4, 8: 4}},
        ("checkpoint", [0, 3, 6, 9], None),
        {},
    ),
    "slow link": ({"links": {(4, 7): 0.15}}, ("communication", [4, 7], None), {}),
    "slow port": ({"links": {(1, 4): 0.1, (4, 7): 0.1}}, ("communication", [4], None), {}),
    "slow network": ({"collective": 1.5}, ("communication", [], None), {}),
    "collections": ({"pauses": "gc"}, ("host_contention", [], None), {}),
    "idle spells": ({"pauses": "idle"}, ("host_contention", [], None), {}),
    "stalled passes": ({"pauses": "pass"}, ("host_contention", [], None), {}),
}


@pytest.fixture
def look_at(tmp_path):
    return lambda rows, **how: analyse(read_trace([write(rows, tmp_path / "trace.csv", **how)]))


def verdict(analysis):
    return [(finding.cause, finding.ranks, finding.stage) for finding in analysis.findings]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_alone_and_priced_as_a_run_without_it_shows(look_at, fault, shape):
    change, finding, cure = FAULTS[fault]
    job = replace(SHAPES[shape], **change)
    found = look_at(job.rows())
    assert verdict(found) == [finding]
    faulty, cured = (replace(SHAPES[shape], clock_error=0, **each) for each in (change, cure))
    truth = faulty.step_time() / cured.step_time()
    assert found.findings[0].slowdown == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize(
    "job",
    [
        *SHAPES.values(),
        Pipeline(stages=1),
        Pipeline(replicas=1),
        Pipeline(steps=1),
        Pipeline(heavy={3: 1.07}, slow={2: 1.03}, uneven=0.02),
        Pipeline(checkpoints={4: 20}, loaders=dict.fromkeys(range(3), 0.02)),
    ],
)
def test_a_healthy_pipeline_has_no_findings(look_at, job):
    found = look_at(job.rows())
    assert (verdict(found), found.steps) == ([], job.steps)


def test_a_slow_rank_and_a_heavy_stage_are_two_findings(look_at):
    found = look_at(Pipeline(slow={4: 2.5}, heavy={3: 1.6}).rows())
    assert verdict(found) == [("slow_rank", [4], None), ("stage_imbalance", [], 3)]


def test_a_slow_rank_shows_among_uneven_batches(look_at):
    found = look_at(Pipeline(slow={4: 2}, uneven=0.35, steps=30).rows())
    assert {each[0] for each in verdict(found)} == {"slow_rank", "workload_imbalance"}
    assert ("slow_rank", [4], None) in verdict(found)


@pytest.mark.parametrize(
    ("pattern", "rank", "factor", "finding"),
    [("compute", 5, 2, ("slow_rank", [5], None)), ("send", 4, 80, ("communication", [4], None))],
)
def test_durations_count_even_if_the_starts_do_not_follow(look_at, pattern, rank, factor, finding):
    rows = Pipeline().rows()
    for row in rows:
        if pattern in row["optype"] and row["rank"] == rank:
            row["duration"] += (factor - 1) * min(row["duration"], 0.002 if factor > 2 else 1)
    assert verdict(look_at(rows)) == [finding]


def test_order_labels_repeats_and_lost_rows_change_nothing(look_at):
    rows = Pipeline(slow={7: 1.5}).rows()
    plain = look_at(rows).findings[0]
    chance = random.Random(0)
    for row in rows:
        row |= {"rank": 900 - 8 * row["rank"], "dp_rank": (row["dp_rank"] + 1) % 3}
    rows = [row for row in rows + rows[:500] if chance.random() > 0.001]
    chance.shuffle(rows)
    (finding,) = look_at(rows).findings
    assert (finding.cause, finding.ranks) == ("slow_rank", [844])
    assert finding.slowdown == pytest.approx(plain.slowdown, rel=0.05)


def test_the_five_needed_columns_and_the_stage_are_enough(look_at):
    columns = ["duration", "start_ts", "optype", "step", "rank", "stage"]
    found = look_at(Pipeline(slow={7: 1.5}).rows(), columns=columns)
    assert verdict(found) == [("slow_rank", [7], None)]


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "Unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "a title and empty rows": lambda text: f"Run 7\n\n{text}\n,,,,,,,,,,\n".encode(),
    "capitals and spaces": lambda text: text.upper().replace(",", ", ").encode(),
    "two files joined": lambda text: (text + text).encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_is_read_however_it_was_saved(tmp_path, way):
    file = write(Pipeline(slow={7: 1.5}, steps=4).rows(), tmp_path / "trace")
    plain = analyse(read_trace([file]))
    file.write_bytes(SAVED_AS[way](file.read_text()))
    assert analyse(read_trace([file])) == plain


HEADER = ",".join(COLUMNS).encode() + b"\n"
ROW = b"0,0,0,1,forward-compute,0.5,0.25,0,0,0,0\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PAR1\x15\x04", "is Parquet; save it as CSV"),
        (b"\x89PNG\0\0", "is not text"),
        (HEADER, "a header and no rows"),
        (HEADER.replace(b"duration", b"ms") + ROW, "has no column duration"),
        (HEADER + ROW + ROW.replace(b"0.25", b"nan"), "line 3: duration is 'nan'"),
        (HEADER + ROW.replace(b"0.25", b"-1"), "line 2: duration is '-1'"),
        (HEADER + ROW.replace(b"0.25", b'"1,250"'), "line 2: duration is '1,250'"),
        (HEADER + ROW.replace(b"0.25", b"0,25"), "line 2: has 12 values"),
        (HEADER + b"#N/A" + ROW[1:], "line 2: dp_rank is '#N/A'"),
        (HEADER + ROW + ROW[:20], "line 3: has 5 values"),
        (HEADER + ROW + b"0,1" + ROW[3:].replace(b"0.5", b"1"), "rank 0 has more than one stage"),
        (gzip.compress(HEADER + ROW * 50)[:-9], "is cut short"),
        (HEADER + ROW * 101, "over 100 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_the_place_and_reason(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(tables, "MOST_ROWS", 100)
    (file := tmp_path / "trace.csv").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_trace([file])
