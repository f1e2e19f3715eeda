"""Puts diagnosis into the collector."""

from datetime import timedelta

from trimtab_collector.diagnosis.api import DiagnosesApi
from trimtab_collector.diagnosis.decisions.triggers import Policy
from trimtab_collector.diagnosis.detector import Detective
from trimtab_collector.diagnosis.gauge import slowdown_gauge
from trimtab_collector.diagnosis.statuses import Signals
from trimtab_collector.diagnosis.store import Cases
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.profiles import Profiles
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.settings import CollectorSettings
from trimtab_runtime.service import Service


def add_diagnosis(
    service: Service[CollectorSettings],
    registry: Registry,
    members: Members,
    series: Series,
    profiles: Profiles,
    retention: timedelta,
) -> Detective:
    policy = Policy(
        cool_down=timedelta(seconds=service.settings.trace_cool_down_seconds),
        hang_after=timedelta(seconds=service.settings.hang_after_seconds),
    )
    cases = Cases(service.store, retention)
    signals = Signals(service.store, members, series.retention)
    detective = Detective(cases, signals, profiles, registry, series, policy)
    registry.on_delete += [cases.delete, signals.delete, profiles.delete]
    service.rpc.add(DiagnosesApi(detective, cases, registry))
    service.background("diagnosis", detective.run)
    service.http.add_metrics(lambda: slowdown_gauge(cases))
    return detective
