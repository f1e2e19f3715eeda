"""A quiet team's latency while another team floods the collector.

    python -m benchmarks.teams

Each flood is sent twice: with a team's token, and as a baseline with the admin token, which is
never held back. It ignores refusals, and sends the next call at once.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from benchmarks.flood import Flood
from tests.support.reports import MadeUpRank, ranks_of
from tests.support.stack import Stack
from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

_API = "/trimtab.collector.v1."
_IN_FLIGHT = 1000
_CONNECTIONS = 10
_FLOODING_RANKS = 64
_PAUSE_SECONDS = 0.05


def reports(ranks: list[MadeUpRank]) -> Iterator[bytes]:
    for rank in itertools.cycle(ranks):
        yield rank.next_report([0.1] * 10).SerializeToString()


def new_jobs() -> Iterator[bytes]:
    while True:
        key = uuid.uuid4().hex
        member = native.Member(id=key, rank=0, owner=True)
        yield native.JoinRequest(job=f"loud/{key}", run_id=key, member=member).SerializeToString()


async def latencies(rank: MadeUpRank, seconds: float) -> list[float]:
    taken, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        started = time.perf_counter()
        await rank.report([0.1])
        taken.append(time.perf_counter() - started)
        await asyncio.sleep(_PAUSE_SECONDS)
    return taken


async def beside(
    rank: MadeUpRank, flood: Flood, bodies: Iterator[bytes], seconds: float
) -> list[float]:
    """The flood's first calls count too."""
    sending = asyncio.create_task(flood.send(bodies))
    taken = await latencies(rank, seconds)
    sending.cancel()
    with suppress(asyncio.CancelledError):
        await sending
    return taken


async def whole_job(stub: api.ReportsStub, ranks: int) -> float:
    started = time.perf_counter()
    members = await ranks_of(stub, f"big/{uuid.uuid4().hex}", ranks)
    await asyncio.gather(*(each.report([0.1] * 10) for each in members))
    await asyncio.gather(*(each.leave() for each in members))
    return time.perf_counter() - started


async def measure(stack: Stack, tokens: dict[str, str], seconds: float, ranks: int) -> None:
    address = stack.address(COLLECTOR.name)
    with ExitStack() as links:
        stubs = {}
        for team, token in tokens.items():
            link = Link(COLLECTOR, token.strip, address=split_address(address, "address"))
            stubs[team] = links.enter_context(
                links.enter_context(closing(link)).call(api.ReportsStub, timeout=120)
            )
        alone = await whole_job(stubs["big"], ranks)
        quiet = await MadeUpRank(stubs["quiet"], "quiet/job").join()
        shared = await whole_job(stubs["big"], ranks)
        print(f"A job of {ranks} ranks joins, reports and leaves in {alone:.1f} s alone,")
        print(f"and in {shared:.1f} s beside another team.\n")
        loud = await ranks_of(stubs["loud"], "loud/job", _FLOODING_RANKS)
        floods = {
            "reads": ("Jobs/GetJob", itertools.repeat(bytes(api.GetJobRequest(name="loud/job")))),
            "reports": ("Reports/Report", reports(loud)),
            "new jobs": ("Reports/Join", new_jobs()),
        }
        print("flood     sent as   median ms   p95 ms  served/s  refused/s")
        row("none", "", await latencies(quiet, seconds), 0, 0)
        # The baselines come last, since they leave the collector work that outlasts them.
        for sender, (kind, (method, bodies)) in itertools.product(
            ("team", "admin"), floods.items()
        ):
            flood = Flood(
                address,
                _API + method,
                connections=_CONNECTIONS,
                in_flight=_IN_FLIGHT,
                token=tokens["loud"] if sender == "team" else stack.token(),
                may_be_shed=True,
            )
            started = time.monotonic()
            taken = await beside(quiet, flood, bodies, seconds)
            spent = time.monotonic() - started
            row(kind, sender, taken, len(flood.seconds) / spent, flood.shed / spent)
            # What the flood has left behind must not count against the next.
            await latencies(quiet, seconds / 4)


def row(kind: str, sender: str, taken: list[float], served: float, refused: float) -> None:
    median, slow = statistics.median(taken), sorted(taken)[int(0.95 * len(taken))]
    print(
        f"{kind:10}{sender:9}{1000 * median:10.1f}{1000 * slow:9.1f}{served:10.0f}{refused:11.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="How long each flood lasts.")
    parser.add_argument("--ranks", type=int, default=1024, help="The size of the honest job.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Stack(Path(home)) as stack:
        tokens = {team: stack.new_token("member", team) for team in ("quiet", "loud", "big")}
        asyncio.run(measure(stack, tokens, options.seconds, options.ranks))


if __name__ == "__main__":
    main()
