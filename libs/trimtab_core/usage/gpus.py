"""What some processes are doing with NVIDIA's GPUs, by NVML. A GPU's trouble is never the job's."""

import ctypes
import functools
import logging
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

log = logging.getLogger("trimtab")

_LIBRARY = "libnvidia-ml.so.1"
_SHARE_WINDOW_SECONDS = 5


class GpuReading(NamedTuple):
    uuid: str
    memory_bytes: int
    # These processes' part of the time for which it was busy. None if it does not say.
    busy: float | None


def read_gpus(pids: Collection[int]) -> list[GpuReading]:
    """The GPUs that any of these processes has open. Without a driver, this costs nothing."""
    readings = []
    for nvml, uuid, device in _devices():
        with suppress(nvml.NVMLError):
            users = nvml.nvmlDeviceGetComputeRunningProcesses(device)
            if ours := [user for user in users if user.pid in pids]:
                memory = sum(user.usedGpuMemory or 0 for user in ours)
                busy = _busy(nvml, device, {u.pid for u in ours}, {u.pid for u in users})
                readings.append(GpuReading(uuid, memory, busy))
    return readings


@functools.cache
def _devices() -> list[tuple[Any, str, Any]]:
    """NVML makes no CUDA context, so it takes none of a GPU's memory and does not upset a fork."""
    try:
        ctypes.CDLL(_LIBRARY)  # Without a driver, the job is spared the import.
        import pynvml as nvml

        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except Exception as error:
        log.debug("GPUs are not measured: %r", error)
        return []
    devices = []
    for index in range(count):
        # A container or a scheduler may deny us some of them.
        with suppress(nvml.NVMLError):
            device = nvml.nvmlDeviceGetHandleByIndex(index)
            devices.append((nvml, nvml.nvmlDeviceGetUUID(device), device))
    return devices


def _busy(nvml: Any, device: Any, ours: set[int], everyone: set[int]) -> float | None:
    """The GPU's own figure, divided by what each process ran; failing that, by their number."""
    try:
        whole: float = min(1.0, nvml.nvmlDeviceGetUtilizationRates(device).gpu / 100)
    except nvml.NVMLError:
        return None
    ran: Counter[int] = Counter()
    if ours != everyone:
        since = round((time.time() - _SHARE_WINDOW_SECONDS) * 1e6)
        with suppress(nvml.NVMLError):
            for sample in nvml.nvmlDeviceGetProcessUtilization(device, since):
                ran[sample.pid] += sample.smUtil
    weights = ran if ran.total() else Counter(everyone)
    return whole * sum(weights[pid] for pid in ours) / weights.total()
