"""What is counted as a job runs, beside its steps. `job.count` takes these, or one of your own.

A signal needs only its declaration to reach the run's profile, where the analysis reads it.
"""

from typing import Literal, NamedTuple


class Signal(NamedTuple):
    name: str
    unit: str
    # How the values of several steps become one.
    combine: Literal["sum", "last", "max"] = "sum"


WORK = Signal("work", "items")
# With WORK, this gives how much the work varies from step to step.
WORK_SQUARED = Signal("work_squared", "items squared")
PARAMETERS = Signal("parameters", "parameters", "last")
SHARDED = Signal("sharded", "flag", "last")
USES_GPU = Signal("uses_gpu", "flag", "last")
GPU_BUSY = Signal("gpu_busy", "s")
# The GPU ran kernels of other processes.
GPU_TAKEN = Signal("gpu_taken", "s")
GPU_WATCHED = Signal("gpu_watched", "s")
# The thread that makes the steps was ready to run, and had no core.
RUN_QUEUE = Signal("run_queue", "s")
# The same thread was on a core.
ON_CORE = Signal("on_core", "s")
# How long that thread took over a fixed sum, which gauges the machine's speed, and how many it did.
GAUGE = Signal("gauge", "s")
GAUGES = Signal("gauges", "readings")
# The speed of the quickest reading, for which the thread most likely had the core to itself.
TOP_SPEED = Signal("top_speed", "sums a second", "max")
# The whole process stood still, as after Ctrl-Z.
SUSPENDED = Signal("suspended", "s")
# Each is counted once in a step, however many files or graphs it takes.
EVALUATIONS = Signal("evaluations", "steps")
SAVES = Signal("saves", "steps")
COMPILATIONS = Signal("compilations", "steps")
# A pass over a loader of training data has begun.
EPOCHS = Signal("epochs", "passes")

# The unit of the signals that `job.log` makes.
METRIC = "metric"
