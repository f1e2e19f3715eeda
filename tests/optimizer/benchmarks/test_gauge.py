"""`cpe_result_val` in the collector."""

import uuid
from datetime import UTC, datetime, timedelta

from prometheus_client.parser import text_string_to_metric_families

from tests.manifests.cpe.manifests import benchmark, items
from tests.optimizer.benchmarks.servers import request
from tests.support.waiting import wait_for
from trimtab_collector.compat.cpe import BenchmarkResults
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkDeleted, BenchmarkMeasured, Reading
from trimtab_runtime.events import Event
from trimtab_runtime.store import Store

OSU = r"printf '# OSU MPI Latency Test\n# Size  Latency (us)\n1  2.5\n1048576  80\n'"


def test_labelled_values_are_exported_until_the_benchmark_is_deleted(stack, client, name):
    short = name.removeprefix("test/")

    def scraped():
        address = stack.address("metrics-collector", "http")
        text = request(address, "/metrics", token=stack.token("reader"))[1]
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        ours = (s for s in samples if s.name == "cpe_result_val" and s.labels["benchmark"] == short)
        return [(sample.labels, sample.value) for sample in ours]

    iteration = {"iterations": items(s=['a"\\']), "configurations": items(c=[1])}
    file = benchmark(name, OSU, iteration=iteration, parserKey="osu")
    (trial,) = client.apply(file, wait=True)[0].trials
    labels = {"benchmark": short, "build": "init", "config": "c=1", "scenario": 's=a"\\'}
    labels |= {"job": trial.name.removeprefix("test/"), "pod": trial.benchmark.pod}
    expected = [
        ({**labels, "key": "latency_us", "attrbs": "size_1"}, 2.5),
        ({**labels, "key": "latency_us", "attrbs": "size_1048576"}, 80),
    ]
    assert wait_for(scraped) == expected
    stack.kill("metrics-collector")
    assert wait_for(scraped) == expected
    edited = benchmark(name, OSU.replace("80", "70"), iteration=iteration, parserKey="osu")
    client.apply(edited, wait=True)
    wait_for(lambda: [value for _, value in scraped()] == [2.5, 70])
    client.delete_experiment(name)
    wait_for(lambda: not scraped())


async def test_late_and_repeated_events_change_nothing(stack):
    store = Store(stack.mongo_url, uuid.uuid4().hex, prefix="test", service_name="test")
    results, start = BenchmarkResults(store, timedelta(days=1)), datetime.now(UTC)

    async def values_after(seconds):
        reading = Reading("v", seconds, f'{{"v":{seconds}}}', start + timedelta(seconds=seconds))
        data = BenchmarkMeasured(name="a/b", uid="u", job="j", reading=reading)
        await results.on_measured(Event.new("benchmark.measured", "a/b", data))
        await results.refresh()
        return [sample.value for sample in next(results.collect()).samples]

    try:
        await store.prepare()
        assert [await values_after(seconds) for seconds in (2, 2, 1, 3)] == [[2], [2], [2], [3]]
        await results.on_deleted(
            Event.new("benchmark.deleted", "a/b", BenchmarkDeleted("a/b", "u"))
        )
        assert await values_after(4) == []
    finally:
        store.close()
