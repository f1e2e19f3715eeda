"""Odd values in every part of events, manifests and HTTP requests."""

import asyncio
import base64
import json
import re
from functools import partial

import nats
import pytest
import yaml

from tests.input import odd, stories
from tests.input.bystander import strict_json
from tests.input.caller import request_for
from tests.input.playing import attempt, fresh, must_pass, play
from tests.manifests.cpe.manifests import benchmark, items, operator
from tests.manifests.morphling.manifests import EXPERIMENT
from tests.support.console import Visitor
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError
from trimtab_console import feed
from trimtab_manifests.bundle import Bundle
from trimtab_present.events import describe_event

OWN_EVENTS = (
    *("job.started", "job.ended", "switch.changed", "trial.started", "trial.finished"),
    *("experiment.finished", "benchmark.measured"),
)


def newest(caller, kind):
    found = caller.ask(
        "Operations/FollowEvents", since_seconds=999, stop_at_end=True, type=kind, last=1
    )
    return found and json.loads(found[-1].json)


def varied_benchmark(name):
    iteration = {"iterations": items(size=[1]), "configurations": items(kind=["a"])}
    return yaml.safe_load(benchmark(name, iteration=iteration, repetition=1))


def test_an_odd_event_is_handled_or_set_aside(odd_stack, caller, bystander):
    async def publish():
        async with await nats.connect(odd_stack.nats_url) as connection:
            for subject, each in odd.sample(cases, 400):
                await connection.jetstream().publish(subject, json.dumps(each.document).encode())

    for story in (stories.job, stories.experiment, stories.benchmark):
        play(caller, story(name := fresh()), must_pass)
    events = {kind: wait_for(partial(newest, caller, kind)) for kind in OWN_EVENTS}
    outside = {"build.completed": {"build": "b"}} | {
        re.sub(r"(?<!\.)([A-Z])", r"_\1", method.replace("/", ".")).lower().lstrip("_"): request
        for method, request in stories.attribution(name)
    }
    for kind, data in outside.items():
        events[kind] = {"id": "1", "type": kind, "subject": f"odd/{name}", "data": data}
        events[kind]["time"] = "2020-01-01T00:00:00Z"
    cases = [
        (f"trimtab.{kind}.odd.{name}", each)
        for kind, event in sorted(events.items())
        for each in odd.documents_like(event)
    ]
    asyncio.run(publish())
    bystander.assert_all_is_well()
    assert bystander.cli("events", "--dead-letters", "--json")
    assert "data: " in bystander.visitor.first_event("")


def test_any_event_can_be_shown():
    event = {"id": "1", "type": "job.usage", "subject": "a/b", "time": "2020-01-01T00:00:00Z"}
    event["data"] = {"usage": [{"role": "w", "cpu_mean_cores": 1, "memory_peak_bytes": 1}]}
    rows = 0
    for each in odd.documents_like(event):
        assert describe_event(each.document)
        rows += bool(row := feed._row(json.dumps(each.document), ""))
        assert "<script>" not in row
    assert rows > 500


@pytest.mark.parametrize(
    "manifest",
    [yaml.safe_load(EXPERIMENT), varied_benchmark("b"), yaml.safe_load(operator("odd/o"))],
    ids=["experiment", "benchmark", "operator"],
)
def test_an_odd_manifest_is_planned_or_refused(manifest):
    planned = 0
    for each in odd.sample(odd.documents_like(manifest), 500):
        try:
            expansions = Bundle.read(json.dumps(each.document).encode()).expand()
        except InvalidInputError:
            continue
        except Exception as error:
            raise AssertionError(str(each)) from error
        planned += 1
        for run in (run for expansion in expansions for run in expansion.runs):
            strict_json(run.spec or "null")
        assert all(map(bytes, expansions))
    assert planned > 20


def test_an_odd_benchmark_runs_or_is_refused(caller, bystander):
    def is_of_the_matrix(path):
        return path[:2] in (("spec", "iterationSpec"), ("metadata", "namespace"))

    started = 0
    for each in odd.sample(odd.documents_like(varied_benchmark("b"), is_of_the_matrix), 20):
        document = each.document
        document["metadata"]["name"] = fresh()
        file = base64.b64encode(json.dumps(document).encode()).decode()
        with bystander.watching(str(each)):
            method = "Experiments/Apply"
            if reply := attempt(caller, method, request_for(method, {"file": file})):
                started += 1
                bystander.show_experiment(reply.experiments[0].name)
    assert started
    bystander.assert_all_is_well()


def test_the_parser_routes_answer_any_request_in_json(odd_stack, bystander):
    visitor = Visitor(odd_stack.address("optimizer-service", "http"), bystander.visitor.headers)
    request = {"parser": "pairs:a", "log": base64.b64encode(b"a=1").decode(), "labels": {"a": "b"}}
    request |= dict.fromkeys(("benchmark", "cluster", "job", "pod"), "a")
    assert visitor.send("/raw-parse", json.dumps(request)).json["pval"] == 1
    for each in odd.sample(odd.documents_like(request), 100):
        for path in ("/raw-parse", "/parse", "/log", "/push"):
            with bystander.watching(f"{path} {each}"):
                answer = visitor.send(path, json.dumps(each.document))
                assert strict_json(answer.text)["status"] in ("OK", "ERROR")
    bystander.assert_all_is_well()


def test_the_console_takes_any_query_and_form(caller, bystander):
    for story in (stories.job, stories.experiment):
        play(caller, story(name := fresh())[:3])
        pages = ["/jobs", "/job", "/download/trace", "/download/capture", "/download/report"]
        if story is stories.experiment:
            pages = ["/experiments", "/experiment", "/trial", "/download/log", "/download/trials"]
        keys = ("name", "run", "q", "rows", "skip", "sort", "steps", "build", "id", "page", "only")
        cases = [(path, key, text) for path in pages for key in keys for text in odd.TEXTS]
        for path, key, text in odd.sample(cases, 60):
            with bystander.watching(f"{path} {key}={text!r:.50}"):
                bystander.page(path, **{"name": f"odd/{name}", key: text[:1000]})
    form = {"command": "no-such-program {x}", "parameters": "x=1", "maximize": "qps"}
    keys = (*form, "name", "trials", "limits", "baseline", "cpu", "memory", "directory", "switch")
    actions = ("/tune", "/apply", "/switch", "/resume", "/sign-in")
    cases = [
        (path, key, text) for path in actions for key in (*keys, "token") for text in odd.TEXTS
    ]
    for path, key, text in odd.sample(cases, 100):
        with bystander.watching(f"{path} {key}={text!r:.50}"):
            answer = bystander.visitor.post(path, **form | {"manifests": text, key: text})
            assert 400 <= answer.status < 500
            assert answer.json["error"]
    bystander.assert_all_is_well()
