"""Turns frequent readings of a process tree into one-second samples and running totals."""

import math
import threading
import time
from collections import Counter, deque
from typing import TYPE_CHECKING

from trimtab_core.growth.watch import GrowthWatch
from trimtab_core.states import RunState
from trimtab_core.usage.gpus import read_gpus
from trimtab_core.usage.tree import ProcessTree, Reading

if TYPE_CHECKING:
    # The launcher starts its command before it loads protobuf.
    from trimtab_protos.native.collector import ReportRequest

_SAMPLE_SECONDS = 1.0
# The kernel counts CPU time in hundredths of a second, so a shorter sample is mostly rounding.
_SHORTEST_SAMPLE_SECONDS = 0.2
_MAX_UNSENT_SAMPLES = 86_400
_SAMPLES_PER_REPORT = 10_000
_BINS_PER_CORE = 50


class CoreLevels:
    """For how long each number of cores was in use."""

    def __init__(self) -> None:
        self._seconds: Counter[int] = Counter()

    def add(self, cores: float, seconds: float) -> None:
        self._seconds[math.ceil(round(cores * _BINS_PER_CORE, 6))] += max(1, round(seconds))

    def quantile(self, share: float, default: float) -> float:
        remaining = share * self._seconds.total()
        for level, seconds in sorted(self._seconds.items()):
            remaining -= seconds
            if remaining <= 0:
                return level / _BINS_PER_CORE
        return default


class UsageMeter:
    """One thread may read while another fills reports."""

    def __init__(self, tree: ProcessTree, started_ns: int) -> None:
        self._tree = tree
        self._lock = threading.Lock()
        self._started_ns = self._read_ns = self._sample_start_ns = started_ns
        self._cpu_seconds = self._sample_start_cpu = 0.0
        self._sample_memory = 0
        self._levels = CoreLevels()
        self._unsent: deque[tuple[int, float, int]] = deque(maxlen=_MAX_UNSENT_SAMPLES)
        self._gpu_peak_bytes = 0
        self.peak_memory_bytes = 0
        self.growth = GrowthWatch()

    @property
    def pids(self) -> frozenset[int]:
        return self._tree.pids

    def read(self) -> Reading:
        reading = self._tree.read()
        with self._lock:
            self._add(reading)
            if self._read_ns - self._sample_start_ns >= _SAMPLE_SECONDS * 1e9:
                self._close_sample()
        return reading

    def finish(self, single_peak_bytes: int = 0, *, has_failed: bool = False) -> None:
        """Take the last reading. `single_peak_bytes` is the kernel's peak for any one process."""
        reading = self._tree.finish(single_peak_bytes)
        with self._lock:
            self._add(reading)
            self._close_sample()
        self.growth.state = RunState.FAILED if has_failed else RunState.SUCCEEDED

    def ran_out_of_memory(self, exit_code: int) -> bool:
        return self._tree.ran_out_of_memory(exit_code)

    def fill(self, report: "ReportRequest") -> bool:
        """Put the totals and the unsent samples in a ReportRequest. True if more are waiting."""
        # GPUs are not read in `read`: a driver can be slow, and a launcher's signals cannot wait.
        for gpu in read_gpus(self._tree.pids):
            report.gpus.add(uuid=gpu.uuid, memory_bytes=gpu.memory_bytes, busy=gpu.busy)
            self.growth.add_device(
                time.perf_counter(), gpu.uuid, gpu.capacity_bytes, gpu.memory_by_pid
            )
            self._gpu_peak_bytes = max(self._gpu_peak_bytes, gpu.memory_bytes)
        report.usage.gpu_memory_peak_bytes = self._gpu_peak_bytes
        self.growth.fill(report)
        with self._lock:
            usage, samples = report.usage, report.batch.samples
            usage.seconds = (self._read_ns - self._started_ns) / 1e9
            usage.cpu_seconds = self._cpu_seconds
            usage.memory_peak_bytes = self.peak_memory_bytes
            mean = usage.cpu_seconds / usage.seconds if usage.seconds else 0.0
            usage.cpu_p95_cores = self._levels.quantile(0.95, mean)
            usage.cpu_peak_cores = self._levels.quantile(1.0, mean)
            for _ in range(min(len(self._unsent), _SAMPLES_PER_REPORT)):
                time_ns, cores, memory = self._unsent.popleft()
                samples.time_ns.append(time_ns)
                samples.cpu_cores.append(cores)
                samples.memory_bytes.append(memory)
            return bool(self._unsent)

    def _add(self, reading: Reading) -> None:
        self._read_ns, self._cpu_seconds = time.perf_counter_ns(), reading.cpu_seconds
        self._sample_memory = max(self._sample_memory, reading.memory_bytes)
        self.peak_memory_bytes = max(self.peak_memory_bytes, reading.memory_bytes)
        self.growth.add_reading(
            self._read_ns / 1e9, reading.held_bytes, reading.memory_bytes, self._tree.processes
        )

    def _close_sample(self) -> None:
        seconds = max((self._read_ns - self._sample_start_ns) / 1e9, _SHORTEST_SAMPLE_SECONDS)
        cores = (self._cpu_seconds - self._sample_start_cpu) / seconds
        self._unsent.append((self._read_ns, cores, self._sample_memory))
        self._levels.add(cores, seconds)
        self._sample_start_ns, self._sample_start_cpu = self._read_ns, self._cpu_seconds
        self._sample_memory = 0
