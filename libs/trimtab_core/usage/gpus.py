"""What some processes are doing with NVIDIA's GPUs, by NVML. A GPU's trouble is never the job's."""

import ctypes
import functools
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

log = logging.getLogger("trimtab")

_LIBRARY = "libnvidia-ml.so.1"
_SHARE_WINDOW_SECONDS = 5


class GpuReading(NamedTuple):
    uuid: str
    memory_bytes: int
    # These processes' part of the time for which any kernel ran. None if the GPU does not say.
    busy: float | None
    # 0 if the GPU does not say.
    capacity_bytes: int = 0
    memory_by_pid: Mapping[int, int] = {}
    # The other processes' part of that time.
    busy_with_others: float = 0.0


class GpuModel(NamedTuple):
    name: str
    memory_bytes: int


class _Device(NamedTuple):
    nvml: Any
    handle: Any
    model: GpuModel


def read_gpus(pids: Collection[int], uuids: Collection[str] = ()) -> list[GpuReading]:
    """The GPUs that any of these processes has open. Without a driver, this costs nothing.

    In a container, NVML may list processes by the host's ids. `uuids` are GPUs that the processes
    are known to have open, so that the only user of such a GPU is one of them.
    """
    readings = []
    for uuid, (nvml, handle, model) in _devices().items():
        with suppress(nvml.NVMLError):
            users = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            ours = [user for user in users if user.pid in pids]
            is_ours_alone = not ours and uuid in uuids and len(users) <= 1
            if not ours and not is_ours_alone:
                continue
            memory = {user.pid: user.usedGpuMemory or 0 for user in ours or users}
            busy, others = _busy(nvml, handle, set(memory), {user.pid for user in users})
            total = sum(memory.values())
            readings.append(GpuReading(uuid, total, busy, model.memory_bytes, memory, others))
    return readings


def gpu_models() -> dict[str, GpuModel]:
    """Every GPU that can be seen, by its UUID."""
    return {uuid: device.model for uuid, device in _devices().items()}


@functools.cache
def _devices() -> dict[str, _Device]:
    """NVML makes no CUDA context, so it takes none of a GPU's memory and does not upset a fork."""
    try:
        ctypes.CDLL(_LIBRARY)  # Without a driver, the job is spared the import.
        import pynvml as nvml

        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except Exception as error:
        log.debug("GPUs are not measured: %r", error)
        return {}
    devices = {}
    for index in range(count):
        # A container or a scheduler may deny us some of them.
        with suppress(nvml.NVMLError):
            whole = nvml.nvmlDeviceGetHandleByIndex(index)
            for handle in _mig_slices(nvml, whole) or [whole]:
                devices[nvml.nvmlDeviceGetUUID(handle)] = _Device(
                    nvml, handle, _model(nvml, handle)
                )
    return devices


def _mig_slices(nvml: Any, whole: Any) -> list[Any]:
    """A divided GPU tells its processes and its memory only to root, but a slice tells anyone."""
    slices = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(whole)):
            with suppress(nvml.NVMLError):  # The indices have gaps.
                slices.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, index))
    return slices


def _model(nvml: Any, handle: Any) -> GpuModel:
    name, memory = "", 0
    with suppress(nvml.NVMLError):
        name = nvml.nvmlDeviceGetName(handle)
    with suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    return GpuModel(name, memory)


def _busy(nvml: Any, handle: Any, ours: set[int], everyone: set[int]) -> tuple[float | None, float]:
    """Our part of the GPU's own figure, and the others'. A MIG slice has no such figure.

    It is divided by what each process ran or, failing that, by their number.
    """
    try:
        whole: float = min(1.0, nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
    except nvml.NVMLError:
        return None, 0.0
    if ours == everyone:
        return whole, 0.0
    ran: Counter[int] = Counter()
    since = round((time.time() - _SHARE_WINDOW_SECONDS) * 1e6)
    with suppress(nvml.NVMLError):
        for sample in nvml.nvmlDeviceGetProcessUtilization(handle, since):
            ran[sample.pid] += sample.smUtil
    weights = ran if ran.total() else Counter(everyone)
    own = whole * sum(weights[pid] for pid in ours) / weights.total()
    return own, whole - own
