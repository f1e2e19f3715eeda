"""What the pages, the forms and the reports say, without a browser."""

import asyncio
import gzip
import html
import io
import json
import re
import zipfile

import pytest

from tests.manifests.cpe.manifests import benchmark, items
from tests.manifests.morphling.manifests import changed, dumped
from tests.optimizer.tuning.morphling import stand_ins
from tests.support.ranks import finish, ranks, wait_for_steps
from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.waiting import wait_for
from trimtab_brain.advice.advisor import waste_score
from trimtab_console.pages import attention
from trimtab_protos.trimtab.collector import v1 as collector

FORM = {"command": "echo y={a}", "parameters": "a=1..4", "maximize": "y"}


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def trial_numbers(page):
    return [int(number) for number in re.findall(r'aria-label="Log of trial (\d+)"', page)]


async def test_the_overview_lists_what_went_wrong_until_it_is_run_again(stack, admin, name):
    async def overview():
        return words(await asyncio.to_thread(admin.page, "/"))

    with linked(stack, collector.ReportsStub) as reports:
        rank = await MadeUpRank(reports, name, age_seconds=120).join(memory=2**32)
        await rank.report([1] * 100, memory=2**32)
        # The overview lists failures by their ends, so this one leads those of other tests.
        await rank.leave(137, oom_killed=True)
        for exit_code in [1] * 12 + [0]:
            await (await MadeUpRank(reports, f"{name}-mended").join()).leave(exit_code)
        assert f"Out of memory {name} It was killed for want of memory" in await overview()
        await (await MadeUpRank(reports, name).join()).leave()
    assert f"Out of memory {name}" not in await overview()
    assert "at 4 GiB" in words(admin.page("/job", name=name, run=rank.run_id))
    assert "earlier run" in words(admin.page("/jobs", q=name, only="troubled", path="x"))


def test_the_most_pressing_comes_first_and_the_healthy_not_at_all():
    found = [collector.Finding("slow_rank", [1], size, summary=str(size)) for size in (1.5, 3)]
    slow = attention.slow([collector.Diagnosis(job="j", findings=[each]) for each in found])
    assert [item.text for item in slow] == ["3", "1.5"]
    uses = [
        collector.JobUse("busy"),
        collector.JobUse("idle", gpus=8, idle=True, idle_seconds=600),
        collector.JobUse("silent", silent=True),
    ]
    silent, idle = attention.silent_or_idle(uses)
    assert (silent.name, idle.text) == ("silent", "No step, and its 8 GPUs unused, for 10 min 0 s.")


async def test_a_job_shows_its_slow_rank_and_its_request_beside_the_advice(
    stack, client, admin, name
):
    # The overview lists only the most wasteful jobs. Each core that lies idle for these five
    # minutes counts as a third of a GiB-hour, so this job outdoes any that other tests left.
    cores = 8 + 4 * max(map(waste_score, client.advise_all(1)), default=0)
    with linked(stack, collector.ReportsStub) as reports:
        members = await ranks_of(reports, name, 4, age_seconds=600, cpu=cores, memory=2**34)
        for rank in members:
            await rank.report([2 if rank.rank == 2 else 1] * 300)
        await asyncio.gather(*(rank.leave() for rank in members))
    page = admin.page("/job", name=name)
    assert "slowest is rank 2, 2 s" in page
    assert re.search(r"Requested 16 GiB Advised [\d.]+ GiB", words(page))
    wait_for(lambda: f"Oversized {name} " in words(admin.page("/")))


def test_a_trace_can_be_downloaded(stack, client, admin, job):
    # A Python's run would have sampled stacks to export, from a moment that we cannot choose.
    assert "no spans" in admin.get("/download/trace", name=job).text
    with ranks(stack, client, job) as (rank,):
        assert admin.post("/switch", name=job, switch="FP", on="true").status == 200
        wait_for_steps(client, job)
        finish(rank)
    assert "Timeline of all ranks" in admin.page("/job", name=job)
    events = json.loads(gzip.decompress(admin.get("/download/trace", name=job).body))
    assert {each["name"] for each in events["traceEvents"] if each["ph"] == "X"} == {"forward"}


def test_trials_are_ranked_sorted_searched_and_paged(client, admin, name):
    command = ["sh", "-c", "test {a} != 3 && echo y={a} cost={a}"]
    options = {"algorithm": "grid", "confirmations": 0, "parallel": 4, "oversubscribe": True}
    client.tune(command, {"a": "1..27"}, maximize="y", limits="cost<=20", name=name, **options)

    def shown(**query):
        return trial_numbers(admin.page("/experiment", name=name, **query))

    assert shown()[:2] + shown(skip=25) == [20, 19, 21, 3]
    assert shown(sort="-param:a")[:2] == [27, 26]
    assert shown(sort="metric:y")[:3] == [1, 2, 4]
    assert shown(q="FAILED", skip="x", sort="param:none") == [3]
    assert "echo y=20 cost=20' Copy" in words(admin.page("/experiment", name=name))


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("command", "echo 'a", "quot"),
        ("command", "no-such-program {a}", "annot run"),
        ("parameters", "a=8..1", "exceeds max"),
        ("parameters", "a", "must be like"),
        ("maximize", "", "a metric"),
        ("limits", "y=3", "must be like"),
        ("trials", "-1", "whole number"),
        ("parallel", "5000", "from 0 to 1024"),
        ("name", "a/b/c", "NAMESPACE/NAME"),
        ("memory", "4", "with its unit"),
        ("baseline", "b=1", "not a parameter"),
        ("trial_timeout", "soon", "not a duration"),
        ("directory", "/no/such/folder", "not on the service's machine"),
    ],
)
def test_an_error_in_the_form_names_its_field(admin, field, value, complaint):
    answer = admin.post("/tune", **FORM | {field: value})
    assert (answer.status, answer.json.get("field")) == (400, field), answer.text
    assert complaint in answer.json["error"]


def test_an_error_in_yaml_names_its_line(admin, name):
    text = b"---\n".join([benchmark(f"{name}-1"), benchmark(name, repetition="many")]).decode()
    answer = admin.post("/apply", manifests=text).json
    assert answer["field"] == "manifests"
    assert text.splitlines()[answer["line"] - 1] == "  repetition: many"
    assert admin.post("/apply", manifests="a: 1\nb: ]\n").json["line"] == 2


def test_morphlings_yaml_runs_with_commands_for_its_images(client, admin, name):
    namespace, _, short = name.partition("/")
    changes = {"metadata.name": short, "metadata.namespace": namespace, "spec.maxNumTrials": 1}
    manifest = dumped(changed(changes | {"spec.trimtab": {"confirmations": 0}})).decode()
    assert "no command" in admin.post("/apply", manifests=manifest).json["error"]
    images = f"example/server={stand_ins.SERVICE}\r\nexample/client={stand_ins.CLIENT}"
    following = admin.post("/apply", manifests=manifest, images=images).json["next"]
    best = client.wait_for_experiment(name).best
    assert f"batch.size={best.values['batch.size']} Copy" in words(admin.page(following))


async def test_a_capture_comes_as_a_file_for_each_rank(stack, admin, name):
    with linked(stack, collector.ReportsStub) as reports:
        good, bad = await ranks_of(reports, name, 2)
        for chunk in (
            collector.CaptureChunk(name, good.id, 0, b"ab"),
            collector.CaptureChunk(name, good.id, 1, b"cd", last=True),
            collector.CaptureChunk(name, bad.id, last=True, error="no torch"),
        ):
            await reports.upload_capture(chunk)
        await asyncio.gather(good.leave(), bad.leave())
    archive = zipfile.ZipFile(io.BytesIO(admin.get("/download/capture", name=name, id=name).body))
    files = {each: archive.read(each) for each in archive.namelist()}
    assert files == {"rank-0.pt.trace.json.gz": b"abcd", "rank-1.error.txt": b"no torch"}


def test_a_regression_leads_its_benchmark_and_the_overview(stack, client, admin, name, tmp_path):
    (score := tmp_path / "score").write_text("score=100\n")
    matrix = {"iterations": items(size=["s"])}
    manifest = benchmark(name, f"cat {score}", iteration=matrix, repetition=2).decode()
    following = admin.post("/apply", manifests=manifest).json["next"]
    client.wait_for_experiment(name)
    score.write_text("score=50\n")
    client.announce_builds(name, "v2", wait=True)
    verdict = "Build v2 is slower than init in 1 of 1 case."
    assert verdict in words(admin.page(following))
    assert "score by build" in admin.page(following)
    assert f"Regression {name} Build v2" in words(admin.page("/"))
    made = stack.json("report", name, "-o", file := tmp_path / "report.html")
    assert (made["kind"], verdict in words(file.read_text())) == ("benchmark", True)


def test_a_report_chooses_between_namesakes_and_explains_mistakes(stack, client, job, tmp_path):
    client.tune(["echo", "y={a}"], {"a": "1,2"}, maximize="y", name=job, confirmations=0)
    file = tmp_path / "report.html"
    assert stack.json("report", job, "-o", file)["kind"] == "job"
    assert stack.json("report", job, "-o", file, "--kind", "experiment")["kind"] == "experiment"
    written = file.read_text()
    assert not re.search(r"<script|<form|<a |<[^<>]*(src=|href=\"(?!data:))", written)
    assert stack.token() not in written
    assert f"did you mean {job}?" in stack.cli("report", f"{job}x", "-o", file, status=2).stderr
    assert "--output" in stack.cli("report", job, "-o", tmp_path / "no/file", status=2).stderr
    assert file.read_text() == written


def test_the_rest_shows_while_services_are_down(stack, admin, job):
    assert "job.started" in admin.first_event(job)
    with stack.without("metrics-collector", "optimizer-service"):
        overview, page = words(admin.page("/")), words(admin.page("/job", name=job))
        assert admin.get("/experiments").status == 503
        assert "job.started" in admin.first_event(job)
    # Other tests of the shared suite may have left events set aside.
    assert re.search(
        r"metrics-collector Down switch-service (\d+ .*?dead-letters )?Healthy", overview
    )
    assert "Nothing needs attention" not in overview
    assert "metrics-collector is not answering" in page
    assert "Trace switches" in page
    assert "not answering" not in admin.page("/job", name=job)
