"""The findings of running jobs, as series that end with them."""

from prometheus_client.core import GaugeMetricFamily

from trimtab_collector.diagnosis.decisions.answer import what_is_wrong
from trimtab_collector.diagnosis.store import Cases

_MAX_JOBS = 1000


async def slowdown_gauge(cases: Cases) -> list[GaugeMetricFamily]:
    slowdowns: dict[tuple[str, ...], float] = {}
    for case in await cases.newest(job="", run_id="", alarmed=True, limit=_MAX_JOBS):
        answer = what_is_wrong(case)
        for finding in answer.findings if answer else ():
            labels = (*case.job.split("/", 1), case.run_id, finding.cause)
            slowdowns.setdefault(labels, finding.slowdown)
    gauge = GaugeMetricFamily(
        "trimtab_job_slowdown",
        "How many times as fast a running job would be without this cause.",
        labels=["namespace", "job_name", "run_id", "cause"],
    )
    for labels, slowdown in slowdowns.items():
        gauge.add_metric(labels, slowdown)
    return [gauge]
