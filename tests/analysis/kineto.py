"""Simulates a host and its GPU, and writes what torch.profiler would. Times are milliseconds."""

import gzip
import itertools
import json
from contextlib import contextmanager

MAIN_THREAD, COMPUTE_STREAM, NCCL_STREAM = 100, 7, 20
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
GEMM = "void at::native::gemm_kernel<float, 128>(float const*, int)"
LAUNCH = 0.01
BASE_NS = 1_790_000_000 * 10**9


class Rank:
    """Kernels queue on their stream, and the host goes on unless it is made to wait."""

    def __init__(self, rank=None, world_size=None, model="NVIDIA H100", clock=5e6):
        self.about = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": model}]}
        self.about["baseTimeNanoseconds"] = BASE_NS
        if rank is not None:
            self.about["distributedInfo"] = {"rank": rank, "world_size": world_size}
        self.events, self.now, self.clock, self.pid = [], 0.0, clock, 4000 + (rank or 0)
        self.free_at = {}
        self._correlations = itertools.count(1)

    def event(self, category, name, start, duration, pid=None, tid=MAIN_THREAD, **arguments):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": self.pid if pid is None else pid,
                "tid": tid,
                "ts": round((self.clock + start) * 1e3, 3),
                "dur": round(duration * 1e3, 3),
                "args": arguments,
            }
        )

    @contextmanager
    def block(self, name, category="user_annotation"):
        start, place = self.now, len(self.events)
        yield
        self.event(category, name, start, self.now - start)
        self.events.insert(place, self.events.pop())

    def step(self, number):
        return self.block(f"ProfilerStep#{number}")

    def function(self, name):
        return self.block(name, "python_function")

    def work(self, duration, name="aten::index", category="cpu_op"):
        with self.block(name, category):
            self.now += duration

    def load(self, duration):
        name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        self.work(duration, name, "user_annotation")

    def call(self, name, duration=LAUNCH):
        correlation = next(self._correlations)
        self.event("cuda_runtime", name, self.now, duration, correlation=correlation)
        self.now += duration
        return correlation

    def start_on(self, stream, gpu=0):
        return max(self.now, self.free_at.get((gpu, stream), 0))

    def run(self, duration, correlation, name=GEMM, stream=COMPUTE_STREAM, gpu=0, **arguments):
        start, category = self.start_on(stream, gpu), arguments.pop("category", "kernel")
        self.event(
            category, name, start, duration, gpu, stream, correlation=correlation, **arguments
        )
        self.free_at[gpu, stream] = start + duration

    def kernel(self, duration, **where):
        with self.block("aten::mm", "cpu_op"):
            correlation = self.call("cudaLaunchKernel")
        self.run(duration, correlation, **where)

    def wait(self, stream, on):
        """Makes one stream wait for what another has queued."""
        self.free_at[0, stream] = max(self.start_on(stream), self.free_at.get((0, on), 0))

    def synchronize(self):
        with self.block("aten::item", "cpu_op"):
            done = max([self.now, *self.free_at.values()])
            self.call("cudaStreamSynchronize", done - self.now + LAUNCH)

    def copy(self, staging, duration):
        """A copy from pageable memory, which the host first moves to a buffer of the driver's."""
        with self.block("aten::to", "cpu_op"):
            correlation = self.call("cudaMemcpyAsync", staging)
        self.run(duration, correlation, "Memcpy HtoD (Pageable -> Device)", category="gpu_memcpy")

    def text(self):
        return json.dumps({**self.about, "traceEvents": self.events}, indent=1)

    def write(self, file):
        content = self.text().encode()
        file.write_bytes(gzip.compress(content, 1) if file.suffix == ".gz" else content)
        return file


def collective(ranks, transfer, *, name=ALL_REDUCE, group="0", overlapped=False):
    """It starts after each rank's queued compute, and ends on all once the last has come."""
    launches = [rank.call("cudaLaunchKernelExC") for rank in ranks]
    for rank in ranks:
        rank.wait(NCCL_STREAM, on=COMPUTE_STREAM)
    end = max(rank.start_on(NCCL_STREAM) for rank in ranks) + transfer
    for rank, launch in zip(ranks, launches, strict=True):
        duration = end - rank.start_on(NCCL_STREAM)
        rank.run(duration, launch, name, NCCL_STREAM, **{"Process Group Name": group})
        if not overlapped:
            rank.wait(COMPUTE_STREAM, on=NCCL_STREAM)


def alone(step, steps=6, **about):
    """One rank, on which `step(rank)` is each step."""
    rank = Rank(**about)
    for number in range(1, steps + 1):
        with rank.step(number):
            step(rank)
    return rank


def together(step, size=4, steps=6):
    """Ranks whose clocks differ, on which `step(ranks)` is each step."""
    ranks = [Rank(number, size, clock=5e6 + 37 * number) for number in range(size)]
    for number in range(1, steps + 1):
        starts = [rank.now for rank in ranks]
        step(ranks)
        for rank, start in zip(ranks, starts, strict=True):
            rank.event("user_annotation", f"ProfilerStep#{number}", start, rank.now - start)
    return ranks
