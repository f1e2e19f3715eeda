"""The two clients. Each subject has a module of async methods, and `Client` has a twin of each."""

from trimtab._client.advice import AsyncAdvice
from trimtab._client.benchmarks import AsyncBenchmarks
from trimtab._client.blocking import BlockingBase, blocking, blocking_iterator
from trimtab._client.capture import AsyncCaptures
from trimtab._client.diffs import AsyncDiffs
from trimtab._client.events import AsyncEvents
from trimtab._client.fleet import AsyncFleet
from trimtab._client.jobs import AsyncJobs
from trimtab._client.notifications import AsyncNotifications
from trimtab._client.switches import AsyncSwitches
from trimtab._client.tokens import AsyncTokens
from trimtab._client.traces import AsyncTraces


class AsyncClient(
    AsyncJobs,
    AsyncDiffs,
    AsyncFleet,
    AsyncSwitches,
    AsyncTraces,
    AsyncCaptures,
    AsyncAdvice,
    AsyncBenchmarks,
    AsyncEvents,
    AsyncNotifications,
    AsyncTokens,
):
    """Does what the CLI does, on the caller's event loop.

    With no arguments it finds the services, the token and `tls` as the CLI does. `addresses` maps
    "switch", "brain", "optimizer" or "collector" to HOST:PORT. Results are the messages of
    `protos/trimtab`, and failures are those of `trimtab.errors`.
    """


class Client(BlockingBase):
    """`AsyncClient` for code that does not await. Safe in threads and inside a running loop."""

    _async_type = AsyncClient

    jobs = blocking(AsyncClient.jobs)
    job = blocking(AsyncClient.job)
    runs = blocking(AsyncClient.runs)
    members = blocking(AsyncClient.members)
    use = blocking(AsyncClient.use)
    delete_job = blocking(AsyncClient.delete_job)
    trace_on = blocking(AsyncClient.trace_on)
    trace_off = blocking(AsyncClient.trace_off)
    trace_status = blocking(AsyncClient.trace_status)
    trace_history = blocking(AsyncClient.trace_history)
    steps = blocking_iterator(AsyncClient.steps)
    spans = blocking_iterator(AsyncClient.spans)
    export_trace = blocking(AsyncClient.export_trace)
    capture = blocking(AsyncClient.capture)
    diagnose = blocking(AsyncClient.diagnose)
    error_output = blocking(AsyncClient.error_output)
    diagnoses = blocking(AsyncClient.diagnoses)
    diff = blocking(AsyncClient.diff)
    run_summary = blocking(AsyncClient.run_summary)
    fleet = blocking(AsyncClient.fleet)
    advise = blocking(AsyncClient.advise)
    advise_all = blocking(AsyncClient.advise_all)
    plans = blocking(AsyncClient.plans)
    tune = blocking(AsyncClient.tune)
    apply = blocking(AsyncClient.apply)
    plan = blocking(AsyncClient.plan)
    experiments = blocking(AsyncClient.experiments)
    experiment = blocking(AsyncClient.experiment)
    watch_experiment = blocking_iterator(AsyncClient.watch_experiment)
    wait_for_experiment = blocking(AsyncClient.wait_for_experiment)
    trial = blocking(AsyncClient.trial)
    resource = blocking(AsyncClient.resource)
    trial_log = blocking_iterator(AsyncClient.trial_log)
    pause_experiment = blocking(AsyncClient.pause_experiment)
    resume_experiment = blocking(AsyncClient.resume_experiment)
    stop_experiment = blocking(AsyncClient.stop_experiment)
    delete_experiment = blocking(AsyncClient.delete_experiment)
    export_experiment = blocking(AsyncClient.export_experiment)
    benchmarks = blocking(AsyncClient.benchmarks)
    benchmark_results = blocking(AsyncClient.benchmark_results)
    announce_builds = blocking(AsyncClient.announce_builds)
    compare = blocking(AsyncClient.compare)
    reparse = blocking(AsyncClient.reparse)
    benchmark_operators = blocking(AsyncClient.benchmark_operators)
    benchmark_operator = blocking(AsyncClient.benchmark_operator)
    delete_benchmark_operator = blocking(AsyncClient.delete_benchmark_operator)
    add_destination = blocking(AsyncClient.add_destination)
    destinations = blocking(AsyncClient.destinations)
    test_destination = blocking(AsyncClient.test_destination)
    remove_destination = blocking(AsyncClient.remove_destination)
    events = blocking_iterator(AsyncClient.events)
    create_token = blocking(AsyncClient.create_token)
    rotate_token = blocking(AsyncClient.rotate_token)
    revoke_token = blocking(AsyncClient.revoke_token)
    tokens = blocking(AsyncClient.tokens)
    changes = blocking(AsyncClient.changes)
    whoami = blocking(AsyncClient.whoami)
    dead_letters = blocking(AsyncClient.dead_letters)
