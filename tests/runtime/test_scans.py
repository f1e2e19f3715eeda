"""No call scans a collection, or far more of an index than it uses.

A tour makes every call once. What it stored is then copied many times under other names, and it is
made again under MongoDB's profiler, which also sees the services' periodic work and consumers.
"""

import asyncio
import hashlib
import re
import uuid
from contextlib import ExitStack, aclosing, closing

import bson
import pymongo
import pytest
from grpclib.client import Channel

from tests.analysis.sampled import passes, profile
from tests.manifests.cpe.manifests import benchmark, items, operator
from tests.optimizer.speedup.simulation import perform
from tests.runtime.profiler import profiled
from tests.support import ROOT
from tests.support.attribution import DISCOVERY, STATE, fetch
from tests.support.backlog import worked_off
from tests.support.console import Visitor
from tests.support.receiver import Receiver
from tests.support.reports import linked, ranks_of
from tests.support.stack import Stack
from tests.support.waiting import eventually
from trimtab import AsyncClient
from trimtab.errors import NotFoundError
from trimtab_cli.attending import attend
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, OPTIMIZER, SWITCH, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos import (
    DataStatusReq,
    DataTypeReq,
    ProfilingClientInfo,
    ProfilingSwitch,
    TrainingDataTraceStub,
    brain,
)
from trimtab_protos.api import storage
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.operations.v1 import GetDiskUseRequest, OperationsStub
from trimtab_protos.trimtab.optimizer import v1 as optimizer
from trimtab_protos.trimtab.switch import v1 as switch

COPIES = 150
# What a query may look at besides twice what it uses. Far fewer than the copies.
SLACK = 40
# These services answer from the request alone.
WITHOUT_A_STORE = {"api.suggestion.Suggestion", "api.v1.beta1.Suggestion"}
_IDENTIFIER = re.compile(rb"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def declared_routes():
    routes = set()
    for file in (ROOT / "protos").rglob("*.proto"):
        text = file.read_text()
        package = "".join(f"{name}." for name in re.findall(r"^package (\S+);", text, re.M))
        for service, body in re.findall(r"^service (\w+) \{(.*?)^\}", text, re.M | re.S):
            if package + service not in WITHOUT_A_STORE:
                routes |= {f"/{package}{service}/{m}" for m in re.findall(r"rpc (\w+)\(", body)}
    return routes


class Tour(ExitStack):
    """With `deleting`, it removes what it made."""

    def __init__(self, stack, client, *, deleting):
        super().__init__()
        self.stack, self.client, self.deleting = stack, client, deleting
        self.key = uuid.uuid4().hex
        self.job = f"tour/job-{self.key}"

    def stub(self, stub_type, service=COLLECTOR):
        return self.enter_context(linked(self.stack, stub_type, service))

    async def show(self, path, **query):
        await asyncio.to_thread(Visitor.admin(self.stack).page, path, **query)

    async def everywhere(self):
        destination = f"tour-{self.key}/hook"
        receiver = self.enter_context(Receiver())
        await self.client.add_destination(destination, receiver.url)
        await self.client.test_destination(destination)
        await self.client.destinations()
        await self.client.remove_destination(destination)
        await asyncio.gather(self.jobs(), self.plans(), self.searches(), self.benchmarks())
        await self.attribution()
        sign_ins = self.stub(switch.PassesStub, SWITCH)
        await sign_ins.spend_pass(switch.Pass(self.key))
        await sign_ins.get_pass(switch.Pass(self.key))
        await self.client.create_token(self.key, "viewer", [self.key])
        await self.client.rotate_token(self.key)
        await self.client.revoke_token(self.key, release_namespaces=True)
        await asyncio.gather(self.client.tokens(), self.client.whoami())
        await asyncio.gather(self.client.changes(), self.client.changes(token=self.key))
        await sign_ins.issue_sign_in()
        await self.client.dead_letters()
        await self.stub(OperationsStub).get_disk_use(GetDiskUseRequest())
        await self.stub(OperationsStub).get_versions()
        await drain(self.client.events(since_seconds=60, follow=False, subject=self.job))
        for path in ("/", "/jobs", "/nodes", "/experiments", "/benchmarks"):
            await self.show(path)
        jobs = self.stub(collector.JobViewsStub)
        searches = self.stub(optimizer.ExperimentViewsStub, OPTIMIZER)
        for text in ("", "tour", "tour nowhere", "nowhere tour"):
            for only in ("", "running", "troubled"):
                await two_pages(jobs.search_jobs, collector.SearchJobsRequest(text, only))
                request = optimizer.SearchExperimentsRequest(text, only.split())
                await two_pages(searches.search_experiments, request)

    async def jobs(self):
        client, job, reports = self.client, self.job, self.stub(collector.ReportsStub)
        await reports.get_time(collector.GetTimeRequest())
        ranks = await ranks_of(reports, job, 2, age_seconds=30, cpu=1, memory=2**32)
        for step_seconds in (0.1, 0.2):
            await asyncio.gather(*(rank.report([step_seconds] * 100) for rank in ranks))
        await self.switches(ranks[0])
        run_id, jobs = ranks[0].run_id, self.stub(collector.JobsStub)
        await reports.upload_capture(collector.CaptureChunk(self.key, ranks[0].id, 0, b"{}", True))
        assert await drain(jobs.read_capture(collector.ReadCaptureRequest(self.key)))
        profiled = ranks[0].next_report([0.2])
        profiled.profile.MergeFrom(profile(lambda number: passes(), 30))
        await reports.report(profiled)
        assert await drain(jobs.read_profiles(collector.ReadProfilesRequest(run_id)))
        await asyncio.gather(client.jobs(), client.runs(job), client.members(run_id), client.use())
        assert await drain(client.steps(job))
        await client.diagnose(job)
        await client.diff(job, old=await client.run_summary(job))
        for scope in ({}, {"job": job}, {"run_id": run_id}):
            for open_only in (False, True):
                await client.diagnoses(**scope, open_only=open_only, limit=10)
        views = self.stub(collector.JobViewsStub)
        await views.list_run_rows(collector.ListRunsRequest(job))
        await views.get_charts(collector.GetChartsRequest(run_id))
        await self.show("/job", name=job)
        await asyncio.gather(ranks[0].leave(1), ranks[1].leave())
        await client.error_output(job)
        await client.fleet(since_seconds=30 * 86400)
        await self.speedup()

        async def is_advised():
            return (await client.advise(job)).runs

        await eventually(is_advised, ignoring=NotFoundError)
        await client.advise_all(10)
        with pytest.raises(NotFoundError):
            await client.job(f"{job}-mistyped")
        links = self.stub(switch.JobLinksStub, SWITCH)
        link = await links.create_job_link(switch.CreateJobLinkRequest(job))
        await links.list_job_links(switch.ListJobLinksRequest(job))
        await links.get_job_link(switch.GetJobLinkRequest(link.code))
        await links.withdraw_job_link(switch.WithdrawJobLinkRequest(job, link.id))
        if self.deleting:
            await client.delete_job(job)

    async def switches(self, rank):
        switches = self.stub(switch.TraceSwitchesStub, SWITCH)
        clusterd = self.stub(TrainingDataTraceStub, SWITCH)
        async with (
            aclosing(switches.watch(switch.WatchRequest(rank.run_id, rank.id, 0, 2))) as ours,
            aclosing(
                clusterd.subscribe_data_trace_switch(ProfilingClientInfo(rank.run_id, "tour"))
            ) as theirs,
        ):
            await anext(ours)
            await self.client.trace_on(self.job, seconds=60, wait_seconds=0)
            await anext(theirs)
            revision = (await anext(ours)).state.revision
            await switches.acknowledge(switch.AcknowledgeRequest(rank.id, revision))
            await switches.start_capture(switch.StartCaptureRequest(self.job, [0], 500, 3))
        off = DataTypeReq(self.job, ProfilingSwitch(*["off"] * 5))
        await clusterd.modify_training_data_trace_switch(off)
        await clusterd.get_training_data_trace_switch(DataStatusReq(self.job))
        await self.client.trace_status(self.job)
        await self.client.trace_history(self.job)

    async def speedup(self):
        speedups = self.stub(optimizer.SpeedupsStub, OPTIMIZER)
        started = await speedups.start_speedup(optimizer.StartSpeedupRequest(self.job, ["train"]))
        address = split_address(self.stack.address(OPTIMIZER.name), "address")
        with closing(Link(OPTIMIZER, self.stack.token, address=address)) as link:
            await attend(link, started.name, perform)
        await speedups.find_settings(optimizer.FindSettingsRequest(self.job, ["train"]))

    async def plans(self):
        dlrover, kinds = self.stub(brain.BrainStub, BRAIN), brain.MetricsType
        # Every tour's job has the same name and model, so each copy is a relative.
        meta = brain.JobMeta(self.key, "recurring", "ada", namespace="tour")
        names = ("recurring-worker-0", "recurring-ps-0")
        pods = [brain.PodMeta(name, mem_usage=2**30, cpu_usage=2) for name in names]

        async def report(kind, **field):
            await dlrover.persist_metrics(brain.JobMetrics("", meta, kind, **field))

        async def plan(stage):
            jobs = [brain.OptimizeJobMeta(self.key)]
            await dlrover.optimize(brain.OptimizeRequest(stage, jobs=jobs))

        await report(kinds.Model_Feature, model_feature=brain.ModelFeature(100, 1000))
        await report(kinds.Workflow_Feature, workflow_feature=brain.WorkflowFeature(node_id="n"))
        await plan("job_stage_create")
        await report(kinds.Runtime_Info, runtime_info=brain.RuntimeInfo(1, pods, 1, 10))
        await report(kinds.Optimization, job_optimization=brain.JobOptimization(1))
        for stage in ("job_stage_ps_initial", "job_stage_worker_initial", "job_stage_running"):
            await plan(stage)
        await report(kinds.Job_Exit_Reason, job_exit_reason="Completed")
        await dlrover.get_job_metrics(brain.JobMetricsRequest(self.key))
        assert await self.client.plans(self.key)

    async def searches(self):
        client, name = self.client, f"tour/search-{self.key}"
        options = {"maximize": "y", "confirmations": 0, "oversubscribe": True}
        search = await client.tune(["echo", "y={x}"], {"x": "1..9"}, name=name, trials=3, **options)
        trial = search.trials[0].name
        await asyncio.gather(client.experiments(), client.trial(trial), client.resource(name))
        assert await drain(client.trial_log(trial))
        await client.export_experiment(name)
        views = self.stub(optimizer.ExperimentViewsStub, OPTIMIZER)
        await views.get_importance(optimizer.NameRequest(name))
        with pytest.raises(NotFoundError):
            await client.experiment(f"{name}-mistyped")

        long = f"{name}-long"
        await client.tune(["sleep", "{x}"], {"x": [600]}, name=long, wait=False, **options)

        async def running():
            return [t.name for t in (await client.experiment(long)).trials if t.state == "running"]

        where = (await eventually(running))[0].split("/")
        results = self.stub(storage.DbStub, OPTIMIZER)
        await results.save_result(storage.SaveResultRequest(*where, [storage.KeyValue("y", "1")]))
        await results.get_result(storage.GetResultRequest(*where))
        await client.pause_experiment(long)
        await client.resume_experiment(long)
        await client.stop_experiment(long)
        await client.wait_for_experiment(long)
        if self.deleting:
            await client.delete_experiment(name)

    async def benchmarks(self):
        client, name = self.client, f"tour/matrix-{self.key}"
        manifest = benchmark(name, iteration={"configurations": items(c=[1, 2])})
        await client.plan(manifest)
        await client.apply(manifest, builds=["1"], oversubscribe=True, wait=True)
        await client.announce_builds(name, "2", wait=True)
        await asyncio.gather(client.benchmark_results(name), client.compare(name))
        await client.reparse(name)
        await client.apply(operator(name))
        await asyncio.gather(client.benchmark_operators(), client.benchmark_operator(name))
        if self.deleting:
            await client.delete_benchmark_operator(name)
            await client.delete_experiment(name)

    async def attribution(self):
        scheduler, key, gpu = self.stub(collector.AttributionStub), self.key, "cuda"
        claims = {
            "allocation_container": collector.AllocationContainer(key, key),
            "allocation_task": collector.AllocationTask(key, key, key, key),
            "container_gpu": collector.ContainerGpu(key, collector.Device(gpu, key)),
            "experiment_id_labels": collector.ExperimentLabels(key, ["label"]),
            "job_experiment": collector.JobExperiment(key, key, ["label"]),
        }
        resources = collector.AllocationResources(key, key, key, [collector.Device(gpu, key)])
        await scheduler.add_node(node := collector.Node(key, ["127.0.0.1"]))
        await scheduler.add_allocation_resources(resources)
        await scheduler.associate_container_runtime_id(collector.ContainerRuntimeId(key, key))
        for kind, claim in claims.items():
            await getattr(scheduler, f"associate_{kind}")(claim)
        for path in (STATE, DISCOVERY, "/metrics"):
            await asyncio.to_thread(fetch, self.stack, path)
        if self.deleting:
            for kind, claim in claims.items():
                await getattr(scheduler, f"disassociate_{kind}")(claim)
            await scheduler.remove_allocation_resources(resources)
            await scheduler.remove_node(node)


async def drain(stream):
    return [item async for item in stream]


async def two_pages(search, request):
    request.page_token = (await search(request)).next_page_token
    await search(request)


def make_tour(stack, *, deleting):
    """Returns once its events have been published and handled."""

    async def run():
        async with stack.client(client_type=AsyncClient) as client:
            with Tour(stack, client, deleting=deleting) as tour:
                await tour.everywhere()
        await worked_off(stack)

    asyncio.run(run())


def multiply(collection):
    """Copy each document, with other ids of the same length even inside encoded messages."""

    def renamed(match, copy):
        digits = iter(hashlib.sha256(b"%d%s" % (copy, match[0])).hexdigest().encode())
        return bytes(byte if byte == ord("-") else next(digits) for byte in match[0])

    originals = [bson.encode(each) for each in collection.find()]
    copies = [
        bson.decode(_IDENTIFIER.sub(lambda match, copy=copy: renamed(match, copy), original))
        for original in originals
        if _IDENTIFIER.search(str(bson.decode(original)["_id"]).encode())
        for copy in range(COPIES)
    ]
    if copies:
        collection.insert_many(copies)


def is_wasteful(operation):
    used = sum(operation.get(key, 0) for key in ("nreturned", "nMatched", "ndeleted"))
    # Looking up a list of ids takes a key for each, whether or not it is there.
    ids = operation["command"].get("filter", {}).get("_id")
    used = max(used, len(ids.get("$in", ())) if isinstance(ids, dict) else 0)
    examined = max(operation.get(key, 0) for key in ("keysExamined", "docsExamined"))
    return "COLLSCAN" in operation["planSummary"] or examined > 2 * used + SLACK


def describe(operation):
    command = operation.get("originatingCommand", operation["command"])
    asked = {key: command[key] for key in ("filter", "q", "query", "sort") if key in command}
    return (
        "{ns}: {planSummary} looked at {keysExamined} keys and {docsExamined} documents".format(
            **operation
        )
        + f" for {asked}"
    )


@pytest.mark.server
def test_no_call_scans_a_collection_or_much_of_an_index(tmp_path, monkeypatch):
    called, request = set(), Channel.request

    def noting(channel, route, *arguments, **options):
        called.add(route)
        return request(channel, route, *arguments, **options)

    monkeypatch.setattr(Channel, "request", noting)
    with (
        Stack(tmp_path, TRIMTAB_METRICS_EVENT_SECONDS="0.1") as stack,
        pymongo.MongoClient(stack.mongo_url, appname="test") as mongo,
    ):
        database = mongo.trimtab
        make_tour(stack, deleting=False)
        for name in database.list_collection_names():
            multiply(database[name])
        planned = {"planSummary": {"$exists": True}, "appName": {"$ne": "test"}}
        with profiled(database, planned) as logged:
            make_tour(stack, deleting=True)
        operations = logged()

    assert declared_routes() - called == set(), "add these to the tour"
    assert len({each["appName"] for each in operations}) == 4
    wasteful = {
        (each["ns"], each["planSummary"]): describe(each)
        for each in filter(is_wasteful, operations)
    }
    assert not wasteful, "\n".join(wasteful.values())
