"""What a scheduler says, by RPC and by event, and what Prometheus then reads."""

import asyncio
import json
import random
import socket
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.error import HTTPError, URLError

import nats
import pytest

from benchmarks.attribution import churn, leftovers
from tests.support.attribution import DISCOVERY, STATE, Scheduler, fetch, mappings, samples, targets
from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import eventually, wait_for
from trimtab.errors import InvalidInputError
from trimtab_collector.attribution.nodes import target_groups
from trimtab_protos.trimtab.collector import v1 as api


@pytest.fixture
def key():
    """In every id of one test."""
    return uuid.uuid4().hex[:8]


@pytest.fixture
async def scheduler(stack):
    with Scheduler(stack) as connected:
        yield connected


async def shows(stack, key, *expected):
    """Ids are written without the key."""

    async def check():
        found = [tuple(text.replace(key, "") for text in row) for row in mappings(stack, key)]
        assert sorted(found) == sorted(expected)
        return True

    await eventually(check, ignoring=AssertionError)


def resources(key, number, *devices):
    given = [api.Device(kind, f"{name}{key}") for kind, name in devices]
    return api.AllocationResources(f"a{key}", f"c{number}{key}", f"r{number}{key}", given)


async def test_a_mapping_is_one_while_it_lives_and_survives_a_restart(stack, scheduler, key):
    task = api.AllocationTask(f"a{key}", "t", 'Trial "3"\\ é', "j")
    job = api.JobExperiment(f"j{key}", f"e{key}", ["x", "x", "y"])
    first = resources(key, 1, ("cuda", "g1"), ("cpu", "p"))
    second = resources(key, 2, ("rocm", "g2"))
    for _ in range(2):
        await scheduler.associate_allocation_task(task)
        await scheduler.associate_job_experiment(job)
        await scheduler.add_allocation_resources(first)
        await scheduler.add_allocation_resources(second)
    await scheduler.add_allocation_resources(api.AllocationResources(f"a{key}", "", f"r{key}"))
    stack.kill("metrics-collector")
    rest = [
        *(("AT", "a", "j", task.name, "t"), ("JE", "e", "j"), ("EL", "e", "x"), ("EL", "e", "y")),
        *(("CA", "a", "c2"), ("CR", "c2", "r2"), ("GC", "c2", "g2")),
    ]
    await shows(stack, key, *rest, ("CA", "a", "c1"), ("CR", "c1", "r1"), ("GC", "c1", "g1"))
    with Scheduler(stack) as again:
        for _ in range(3):
            await again.remove_allocation_resources(first)
        await shows(stack, key, *rest)
        await again.remove_allocation_resources(second)
        await again.disassociate_allocation_task(task)
        await again.disassociate_job_experiment(job)
        await shows(stack, key)
        await again.associate_allocation_task(task)
        await shows(stack, key, rest[0])
        await again.disassociate_allocation_task(task)


async def test_the_single_operations_on_a_container(stack, scheduler, key):
    container = f"c{key}"
    placed = api.AllocationContainer("a", container)
    gpus = [api.ContainerGpu(container, api.Device("cuda", each)) for each in ("g1", "g2")]
    await scheduler.disassociate_allocation_container(placed)
    await scheduler.associate_allocation_container(api.AllocationContainer("old", container))
    await scheduler.associate_allocation_container(placed)
    await scheduler.associate_container_runtime_id(api.ContainerRuntimeId(container, "r"))
    await asyncio.gather(*map(scheduler.associate_container_gpu, gpus))
    await scheduler.disassociate_container_gpu(gpus[0])
    await shows(stack, key, ("CA", "a", "c"), ("CR", "c", "r"), ("GC", "c", "g2"))
    await scheduler.disassociate_allocation_container(api.AllocationContainer("old", container))
    await scheduler.associate_container_gpu(gpus[0])
    both = [("GC", "c", "g1"), ("GC", "c", "g2")]
    await shows(stack, key, ("CA", "a", "c"), ("CR", "c", "r"), *both)
    await scheduler.disassociate_allocation_container(placed)
    await shows(stack, key)


async def test_labels_last_as_long_as_any_job_and_an_edit_replaces_them(stack, scheduler, key):
    experiment = f"e{key}"
    jobs = [api.JobExperiment(job + key, experiment, ["both", job]) for job in ("j1", "j2")]
    await asyncio.gather(*map(scheduler.associate_job_experiment, jobs))
    await scheduler.disassociate_job_experiment(jobs[0])
    await shows(stack, key, ("JE", "e", "j2"), ("EL", "e", "both"), ("EL", "e", "j2"))
    await scheduler.associate_experiment_id_labels(api.ExperimentLabels(experiment, ["both", "n"]))
    await shows(stack, key, ("JE", "e", "j2"), ("EL", "e", "both"), ("EL", "e", "n"))
    await scheduler.disassociate_job_experiment(jobs[1])
    await scheduler.disassociate_experiment_id_labels(api.ExperimentLabels(experiment, ["n"]))
    await shows(stack, key, ("EL", "e", "both"))
    await scheduler.associate_experiment_id_labels(api.ExperimentLabels(experiment))
    await shows(stack, key)


async def test_events_may_repeat_and_come_in_any_order(stack, client, key):
    def container(number):
        device = {"type": "cuda", "uuid": f"g{number}"}
        ids = {"allocation_id": "a", "container_id": f"c{number}{key}", "runtime_id": f"r{number}"}
        return {**ids, "devices": [device]}

    history = [
        *(("add_allocation_resources", container(number)) for number in range(12)),
        *(("remove_allocation_resources", container(number)) for number in range(12)),
        ("add_allocation_resources", container(5)),
        ("associate_experiment_id_labels", {"experiment_id": f"e{key}", "labels": ["old"]}),
        ("associate_experiment_id_labels", {"experiment_id": f"e{key}", "labels": ["new"]}),
        ("add_node", {"id": f"gone{key}"}),
        ("remove_node", {"id": f"gone{key}"}),
    ]
    began = datetime.now(UTC)
    timed = [(*each, began + timedelta(microseconds=10 * n)) for n, each in enumerate(history)]
    untimed = {"job_id": f"j{key}", "experiment_id": "e"}
    sent = [
        *random.Random(1).sample(timed * 2, 2 * len(timed)),
        ("associate_job_experiment", untimed, None),
        ("disassociate_job_experiment", untimed, None),
        ("add_node", {"id": f"late{key}"}, began + timedelta(days=1)),
    ]
    refusals = []

    async def refused(error):
        refusals.append(str(error))

    url = Path(stack.json("status")["attributions_url_file"]).read_text().strip()
    outside = await nats.connect(url, inbox_prefix="_ATTRIBUTIONS", error_cb=refused)
    inside = await nats.connect(stack.nats_url)
    try:
        for name, data, time in sent:
            event = {"id": "1", "type": name, "time": time and time.isoformat(), "data": data}
            subject = f"trimtab.attribution.{name}.test.{key}"
            await outside.jetstream().publish(subject, json.dumps(event).encode())
        await outside.publish(f"trimtab.job.deleted.test.{key}", b"{}")
        await outside.subscribe("trimtab.>")

        async def all_handled():
            info = await inside.jetstream().consumer_info(
                "TRIMTAB", "trimtab-collector-attribution"
            )
            return len(refusals) == 2 and not (info.num_pending or info.num_ack_pending)

        await eventually(all_handled)
    finally:
        await asyncio.gather(outside.close(), inside.close())
    await shows(
        stack, key, ("CA", "a", "c5"), ("CR", "c5", "r5"), ("GC", "c5", "g5"), ("EL", "e", "new")
    )
    wait_for(lambda: not targets(stack, key))
    (letter,) = wait_for(lambda: [each for each in client.dead_letters() if key in each.subject])
    assert "time: is over an hour ahead" in letter.reason


async def test_discovery_lists_each_exporter_that_a_node_has(stack, scheduler, key):
    gpus = api.Capacity(gpus=8)
    nodes = [
        api.Node(f"gpu{key}", ["gpu.test"], ["a", "b"], gpus),
        api.Node(f"cpu{key}", ["127.0.0.2", "::1"]),
        api.Node(f"own{key}", ["own.test"], capacity=gpus, dcgm_port=1, cadvisor_port=0),
        api.Node(f"bare{key}"),
    ]
    await asyncio.gather(*map(scheduler.add_node, nodes))
    await scheduler.add_node(api.Node(f"brief{key}", ["brief.test"], keep_seconds=0.1))
    expected = {
        f"gpu{key}": (["gpu.test:9400", "gpu.test:8080"], "a,b"),
        f"cpu{key}": (["127.0.0.2:8080", "[::1]:8080"], ""),
        f"own{key}": (["own.test:1"], ""),
        f"bare{key}": ([], ""),
    }
    wait_for(lambda: targets(stack, key) == expected)
    await asyncio.gather(*map(scheduler.remove_node, nodes))
    wait_for(lambda: not targets(stack, key))


def test_discovery_of_no_nodes_is_an_empty_list():
    assert json.dumps(target_groups([], 9400, 8080)) == "[]"


def test_discovery_is_unavailable_until_the_state_is_loaded(stack):
    port = free_port()
    command = Path(TRIMTAB).with_name("metrics-collector")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        servers = {
            "TRIMTAB_MONGO_URL": f"mongodb://127.0.0.1:{mute.getsockname()[1]}",
            "TRIMTAB_NATS_URL": stack.nats_url,
        }
        with stack.spawn(command, "--grpc-port", free_port(), "--http-port", port, env=servers):
            options = {"address": f"127.0.0.1:{port}"}
            health = wait_for(
                lambda: fetch(stack, "/debug/prom/metrics", **options), ignoring=URLError
            )
            assert "determined_healthy 0.0" in health
            for path in (DISCOVERY, STATE):
                with pytest.raises(HTTPError, match="503"):
                    fetch(stack, path, **options)


def test_the_routes_take_any_method_and_the_reader_token_and_are_timed(stack):
    def count(name):
        found = samples(fetch(stack, "/debug/prom/metrics"), STATE)
        return sum(sample.value for sample in found if sample.name == name)

    names = ("trimtab_http_seconds_count", "trimtab_http_errors_total")
    calls, errors = map(count, names)
    assert fetch(stack, STATE, method="POST").count("# TYPE det_") == 6
    for path in (STATE, DISCOVERY, "/debug/prom/metrics"):
        with pytest.raises(HTTPError, match="403"):
            fetch(stack, path, token=stack.token("trainer"))
    assert [*map(count, names)] == [calls + 2, errors + 1]
    wait_for(lambda: "determined_healthy 1.0" in fetch(stack, "/debug/prom/metrics"))
    assert "det_job" not in fetch(stack, "/debug/prom/metrics")


@pytest.mark.parametrize(
    ("method", "request_", "named"),
    [
        ("associate_allocation_container", api.AllocationContainer("a"), "container_id"),
        ("associate_container_gpu", api.ContainerGpu("c"), "device"),
        ("associate_container_gpu", api.ContainerGpu("c", api.Device("cuda")), "device.uuid"),
        ("associate_job_experiment", api.JobExperiment("j", "e", ["a\nb"]), "labels"),
        ("add_node", api.Node("n", ["host:8080"]), "addresses"),
        ("add_node", api.Node("n", dcgm_port=70000), "dcgm_port"),
    ],
)
async def test_a_bad_request_names_its_field(scheduler, method, request_, named):
    with pytest.raises(InvalidInputError, match=f"^{named}: "):
        await getattr(scheduler, method)(request_)


async def test_jobs_that_have_come_and_gone_leave_no_series(stack, key):
    """`benchmarks.attribution` does this with 10,000."""
    await churn(stack, key, jobs=60)
    wait_for(lambda: not leftovers(stack, key))
