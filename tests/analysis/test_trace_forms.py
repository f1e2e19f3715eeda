"""A profiler's trace gives one answer, in every form in which PyTorch or a user has saved it."""

import gzip
import json
import random
import re

import pytest

from tests.analysis.kineto import alone
from trimtab.errors import InvalidInputError
from trimtab_analysis import diagnose_files
from trimtab_analysis.files import events, kineto

OLD_CATEGORIES = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
}


def step(rank):
    rank.load(30)
    for _ in range(5):
        rank.kernel(10)
    rank.synchronize()


def with_each(change):
    def form(rank):
        rank.events = [{**event, **change(event)} for event in rank.events]
        return rank.text()

    return form


def replacing(old, new):
    return lambda rank: rank.text().replace(old, new)


def with_argument(value):
    return replacing('"correlation"', f'"blocks per SM": {value}, "correlation"')


def with_lost_times(rank):
    kernel = next(event for event in rank.events if event["cat"] == "kernel")
    for event in rank.events:
        event["ts"] += 1.7e15
    rank.events += [{**kernel, "ts": 0, "dur": 1.7e15}, {**kernel, "ts": 0}, {**kernel, "dur": -5}]
    return rank.text()


def with_waits_on_streams(rank):
    first = rank.events[0]
    rank.events += [{**first, "cat": c, "dur": 1e6} for c in ("cuda_sync", "gpu_user_annotation")]
    return rank.text()


FORMS = {
    "one line": lambda rank: json.dumps({"traceEvents": rank.events, **rank.about}),
    "bare array": lambda rank: json.dumps(rank.events),
    "trailing comma": lambda rank: json.dumps(rank.events)[:-1] + ", {},]",
    "shuffled": lambda rank: json.dumps(random.Random(0).sample(rank.events, len(rank.events))),
    "CRLF": replacing("\n", "\r\n"),
    "UTF-16": lambda rank: rank.text().encode("utf-16"),
    "byte order mark": lambda rank: rank.text().encode("utf-8-sig"),
    "bad byte": lambda rank: rank.text().encode().replace(b"aten::mm", b"aten::\xff"),
    "gzip": lambda rank: gzip.compress(rank.text().encode()),
    "old categories": with_each(lambda e: {"cat": OLD_CATEGORIES[e["cat"]]}),
    "quoted": with_each(lambda e: {key: str(e[key]) for key in ("pid", "tid", "ts", "dur")}),
    "driver": replacing("cuda_runtime", "cuda_driver"),
    "control characters": replacing("aten::mm", "aten::\x01m\nm"),
    "Windows path": replacing("aten::mm", r"C:\Users\me\\train.py \"\ud800"),
    "lost times": with_lost_times,
    "waits on streams": with_waits_on_streams,
    **{value: with_argument(value) for value in ("NaN", "inf", "-nan", "N/A", "", "9" * 30)},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_does_not_change_the_answer(tmp_path, monkeypatch, form):
    monkeypatch.setattr(events, "_PIECE", 1001)
    content = FORMS[form](alone(step))
    file = tmp_path / "trace.json"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    found = diagnose_files([file])
    (gpu,) = found.gpu_time
    assert [finding.cause for finding in found.findings] == ["data_loader"]
    assert (gpu.step, gpu.compute) == pytest.approx((0.080, 0.050), rel=0.002)


def test_the_rank_may_come_after_the_events(tmp_path):
    rank = alone(step, rank=5, world_size=8)
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": rank.events, **rank.about}))
    found = diagnose_files([tmp_path])
    assert (found.gpu_time[0].rank, found.world_size) == (5, 8)


@pytest.mark.parametrize(("name", "message"), [("a.json", "not whole JSON"), ("a.gz", "cut short")])
def test_a_truncated_trace_is_refused_since_the_gpus_events_come_last(tmp_path, name, message):
    file = alone(step).write(tmp_path / name)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(InvalidInputError, match=message):
        diagnose_files([file])


@pytest.mark.parametrize(
    ("limit", "message"), [("_MOST_EVENTS", "over 50 events"), ("_MOST_BYTES", "over 50 B of text")]
)
@pytest.mark.parametrize("name", ["a.json", "a.gz"])
def test_a_trace_past_a_limit_is_refused(tmp_path, monkeypatch, name, limit, message):
    monkeypatch.setattr(events, limit, 50)
    monkeypatch.setattr(events, "_PIECE", 1000)
    with pytest.raises(InvalidInputError, match=re.escape(message)):
        diagnose_files([alone(step).write(tmp_path / name)])


def test_names_that_never_repeat_are_not_all_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(kineto, "_MOST_CHARACTERS", 2000)
    rank = alone(step)
    for number, event in enumerate(rank.events):
        if event["cat"] == "kernel":
            event["name"] = f"kernel_{number}"
    (gpu,) = diagnose_files([rank.write(tmp_path / "trace.json")]).gpu_time
    assert (gpu.top_kernels[0].name, gpu.compute) == ("(other)", pytest.approx(0.050))
