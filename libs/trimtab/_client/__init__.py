"""The clients. Each subject has a module with its async methods and their blocking twins."""

from trimtab._client.advice import AsyncAdvice, BlockingAdvice
from trimtab._client.benchmarks import AsyncBenchmarks, BlockingBenchmarks
from trimtab._client.diagnoses import AsyncDiagnoses, BlockingDiagnoses
from trimtab._client.events import AsyncEvents, BlockingEvents
from trimtab._client.experiments import BlockingExperiments
from trimtab._client.jobs import AsyncJobs, BlockingJobs
from trimtab._client.switches import AsyncSwitches, BlockingSwitches
from trimtab._client.traces import AsyncTraces, BlockingTraces


class AsyncClient(
    AsyncJobs, AsyncSwitches, AsyncTraces, AsyncDiagnoses, AsyncAdvice, AsyncBenchmarks, AsyncEvents
):
    """Does what the CLI does, on the caller's event loop.

    With no arguments it finds the services, the token and `tls` as the CLI does. `addresses` maps
    "switch", "brain", "optimizer" or "collector" to HOST:PORT. Results are the messages of
    `protos/trimtab`, and failures are those of `trimtab.errors`.
    """


class Client(
    BlockingJobs,
    BlockingSwitches,
    BlockingTraces,
    BlockingDiagnoses,
    BlockingAdvice,
    BlockingExperiments,
    BlockingBenchmarks,
    BlockingEvents,
):
    """`AsyncClient` for code that does not await. Safe in threads and inside a running loop."""

    _async_type = AsyncClient
