"""Turns the kubelet's readings of a pod into the samples and totals that a launcher reports."""

import json
import time
from dataclasses import dataclass
from datetime import datetime

from trimtab_collector.jobs.heartbeat import STALE_AFTER
from trimtab_core.usage.meter import CoreLevels
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Usage


@dataclass(frozen=True)
class PodReading:
    """Times are Unix seconds by the node's clock."""

    started: float
    time: float
    cpu_seconds: float
    # The working set, by which the kernel and the kubelet judge a pod.
    memory_bytes: int


def read_summary(body: bytes) -> dict[str, PodReading]:
    """By pod uid, from /stats/summary. A pod that has only just started has no figures yet."""
    readings = {}
    for pod in json.loads(body).get("pods") or ():
        cpu, memory = pod.get("cpu") or {}, pod.get("memory") or {}
        has_figures = "usageCoreNanoSeconds" in cpu and memory.get("workingSetBytes")
        if has_figures and cpu.get("time") and pod.get("startTime") and pod.get("containers"):
            readings[pod["podRef"]["uid"]] = PodReading(
                datetime.fromisoformat(pod["startTime"]).timestamp(),
                datetime.fromisoformat(cpu["time"]).timestamp(),
                cpu["usageCoreNanoSeconds"] / 1e9,
                memory["workingSetBytes"],
            )
    return readings


class PodMeter:
    """`earlier` is what another leader measured, which this one carries on from."""

    def __init__(self, earlier: Usage | None = None) -> None:
        self.cpu_cores: float | None = None
        self.memory_bytes: int | None = None
        self._read_at = 0.0
        self._usage = earlier or Usage()
        self._is_measured = earlier is not None
        self._levels = CoreLevels()
        if earlier is not None:
            self._levels.add(earlier.cpu_p95_cores, earlier.seconds)

    def add(self, reading: PodReading) -> bool:
        """False if the kubelet has not looked at the pod again since its last answer."""
        usage = self._usage
        seconds = reading.time - reading.started
        if seconds < usage.seconds + 1:
            return False
        # The counter starts again when a pod's sandbox is made anew.
        cores = max(0.0, reading.cpu_seconds - usage.cpu_seconds) / (seconds - usage.seconds)
        self._levels.add(cores, seconds - usage.seconds)
        self.cpu_cores, self.memory_bytes = cores, reading.memory_bytes
        usage.seconds, usage.cpu_seconds = seconds, reading.cpu_seconds
        usage.cpu_p95_cores = self._levels.quantile(0.95, cores)
        usage.cpu_peak_cores = max(usage.cpu_peak_cores, self._levels.quantile(1.0, cores))
        usage.memory_peak_bytes = max(usage.memory_peak_bytes, reading.memory_bytes)
        self._is_measured, self._read_at = True, time.monotonic()
        return True

    def forget_if_stale(self) -> None:
        if time.monotonic() - self._read_at > STALE_AFTER.total_seconds():
            self.cpu_cores = self.memory_bytes = None

    def note_kill(self, limit_bytes: int) -> None:
        """A container that was killed for memory reached its limit, whatever the readings saw."""
        self._usage.memory_peak_bytes = max(self._usage.memory_peak_bytes, limit_bytes)
        self._is_measured = self._is_measured or limit_bytes > 0

    def fill(self, report: native.ReportRequest, sampled_ns: int | None = None) -> None:
        """A pod that was never measured reports no usage, which advice would take for none."""
        if self._is_measured:
            report.usage.SetInParent()
            report.usage.MergeFromString(bytes(self._usage))
        if sampled_ns is not None:
            samples = report.batch.samples
            samples.time_ns.append(sampled_ns)
            samples.cpu_cores.append(self.cpu_cores or 0)
            samples.memory_bytes.append(self.memory_bytes or 0)
