"""Exports and marker folders as the SDK writes them, profiler traces, and the command."""

import gzip
import json
import subprocess

import pytest

from tests.analysis.data_parallel import SWITCHES, Job
from tests.support.stack import TRIMTAB
from trimtab._client.records import TracedSpan
from trimtab._client.timeline import Timeline
from trimtab.errors import InvalidInputError
from trimtab.probe.spans import Label
from trimtab.uplink.markers import MarkerFiles
from trimtab_analysis import analyse, read_trace, trace_from_batches

EPOCH_NS = 1_790_000_000 * 10**9
FAULTY = Job(slow={2: 1.8}, slow_loaders={1: 45}, buckets=3)


def export(spans, folder):
    file = folder / "timeline.json"
    with file.open("w") as output:
        timeline = Timeline(output, "team/train", "run", 0)
        for name, rank, step, start, duration in spans:
            what = SWITCHES[name], name, step, start, duration
            timeline.add(TracedSpan(rank, 0, "node", 7, *what, False, "", "", 0))
        timeline.finish()
    return file


def markers(spans, folder, run="run"):
    for rank in {span[1] for span in spans}:
        own = [(Label(SWITCHES[name], name), *rest, 7) for name, of, *rest in spans if of == rank]
        MarkerFiles(folder, rank, 10**9).write(run, own, EPOCH_NS)
    return folder


def verdict(*paths):
    return [(finding.cause, finding.ranks) for finding in analyse(read_trace(paths)).findings]


def later(spans, steps, seconds):
    return [(n, r, step + steps, start + int(seconds * 1e9), d) for n, r, step, start, d in spans]


@pytest.mark.parametrize("write", [export, markers])
def test_a_file_gives_what_the_live_trace_gave(tmp_path, write):
    live = analyse(trace_from_batches(FAULTY.batches()))
    found = analyse(read_trace([write(FAULTY.spans(), tmp_path)]))
    assert [(f.cause, f.ranks) for f in found.findings] == [
        ("slow_rank", [2]),
        ("data_loader", [1]),
    ]
    for ours, theirs in zip(found.findings, live.findings, strict=True):
        assert ours.slowdown == pytest.approx(theirs.slowdown, abs=0.002)


@pytest.mark.parametrize("write", [export, markers])
@pytest.mark.parametrize("steps_between", [0, 300])
def test_of_healthy_and_slow_steps_the_slow_ones_are_judged(tmp_path, write, steps_between):
    healthy = Job(steps=30, seed=1).spans()
    ended = max(start + duration for *_, start, duration in healthy) / 1e9
    slow = later(Job(slow={3: 1.4}).spans(), 30 + steps_between, ended + steps_between)
    assert verdict(write(healthy + slow, tmp_path)) == [("slow_rank", [3])]


def test_markers_of_a_restarted_and_still_running_job(tmp_path):
    markers(Job(slow={0: 3}).spans() + later(Job(slow={1: 1.5}).spans(), 0, 60), tmp_path)
    with next((tmp_path / "run" / "0").iterdir()).open("a") as unfinished:
        unfinished.write('{"Kind":1,"Fl')
    assert verdict(tmp_path / "run") == [("slow_rank", [1])]


def test_markers_compare_within_the_stages_of_parallel_group_json(tmp_path):
    markers(Job(slow={2: 1.6, 3: 1.6}).spans(), tmp_path)
    for rank in range(4):
        groups = {"g": {"group_name": "pp", "group_rank": rank // 2, "global_ranks": []}}
        (tmp_path / "run" / str(rank) / "parallel_group.json").write_text(json.dumps(groups))
    assert verdict(tmp_path) == [("stage_imbalance", [])]


def test_a_folder_of_two_runs_asks_which(tmp_path):
    for run in ("first", "second"):
        markers(Job().spans(), tmp_path, run)
    with pytest.raises(InvalidInputError, match="holds 2 runs; give one"):
        read_trace([tmp_path])


def test_an_export_without_steps_names_the_switch(tmp_path):
    with pytest.raises(InvalidInputError, match="with the switch Step on"):
        read_trace([export(Job(marked=("forward",)).spans(), tmp_path)])


def gpu_profile(job, rank):
    """The device runs the job, and the host queues each step's work in no time."""
    events = []
    for name, of, step, start, duration in job.spans():
        event = {"ph": "X", "tid": 7, "ts": start / 1000, "dur": duration / 1000}
        if of != rank:
            continue
        if name == "step":
            event["name"] = f"ProfilerStep#{step}"
            events.append({**event, "cat": "user_annotation", "tid": 1, "dur": 50})
            events.append({**event, "cat": "gpu_user_annotation"})
        elif name == "dataloader":
            name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
            events.append({**event, "cat": "user_annotation", "tid": 1, "name": name})
        else:
            name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL" if name == "all_reduce" else "gemm"
            events.append({**event, "cat": "kernel", "name": name})
    return json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}).encode()


@pytest.mark.parametrize(
    ("job", "findings"),
    [
        (Job(), []),
        (Job(slow={2: 1.5}), [("slow_rank", [2])]),
        (Job(slow_loaders={3: 60}), [("data_loader", [3])]),
    ],
)
def test_gpu_profiles_are_judged_by_their_kernels(tmp_path, job, findings):
    for rank in range(job.ranks):
        file = tmp_path / f"node_{9 - rank}.pt.trace.json.gz"
        file.write_bytes(gzip.compress(gpu_profile(job, rank)))
    (tmp_path / "config.json").write_text('{"batch": 32}')
    assert verdict(tmp_path) == findings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"traceEvents": [{"ph": "X", "na', "is not whole JSON"),
        ('{"batch": 32}', "has no traceEvents"),
        ('{"traceEvents": []}', "marks no steps"),
        ('{"traceEvents": [{"ph": "X", "ts": "soon"}]}', "event 1: ts is 'soon', and must be a"),
        ('[{"ph": "M"}, {"ph": "X", "name": "a", "ts": 1, "dur": NaN}]', "event 2: dur is nan"),
        ('[{"ph": "X", "name": null, "ts": 1, "dur": 1}]', "event 1: name is missing"),
        ('[{"ph": "X", "name": "a", "ts": 1, "dur": 1, "cat": 5}]', "event 1: is malformed"),
        ("[1, 2]", "event 1: 1 must be an object"),
        ('{"Flag": 2, "Timestamp": 1}\n', "line 1: Id is missing"),
        ('{"Flag": "2", "Timestamp": 1, "Id": 1}\n', "line 1: Flag is '2', and must be a finite"),
    ],
)
def test_json_that_is_no_trace_is_refused(tmp_path, content, message):
    (file := tmp_path / "trace.json").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        read_trace([file])


@pytest.mark.slow
def test_the_command_needs_no_service(tmp_path):
    def diagnose(*arguments):
        environment = {"TRIMTAB_HOME": str(tmp_path / "home")}
        command = [TRIMTAB, "diagnose", "--file", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    file = export(FAULTY.spans(), tmp_path)
    finding = json.loads(diagnose(file, "--json").stdout)["findings"][0]
    assert (finding["cause"], finding["ranks"]) == ("slow_rank", [2])
    shown = diagnose(file).stdout
    assert all(
        text in shown for text in ["slow_rank, rank 2", finding["advice"], *finding["evidence"]]
    )
    missing = diagnose(tmp_path / "absent.json")
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "absent.json: cannot be read" in missing.stderr
    assert not (tmp_path / "home").exists()
