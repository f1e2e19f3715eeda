"""Every page, file and action of the console, with the roles that it serves.

A role opens a route, and the services then keep its calls to the visitor's namespaces.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from trimtab_console import actions, downloads, feed
from trimtab_console.pages import fleet, lists, overview, sharing, trial
from trimtab_present.pages import experiment, job
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import Page, Query
from trimtab_runtime.access import Access
from trimtab_search.algorithms import NAMES

FEED = "/events/stream"
# The one page that is opened by a link to a job, and not by who the visitor is.
SHARED = "/shared"


async def _new(fetcher: Fetcher, query: Query) -> Page:
    kind = "benchmark" if query.get("from") == "benchmark" else "experiment"
    return Page("new", f"New {kind}", f"{kind}s", content={"algorithms": NAMES})


PAGES: dict[str, Callable[[Fetcher, Query], Awaitable[Page]]] = {
    "/": overview.overview,
    "/nodes": overview.nodes,
    "/fleet": fleet.fleet,
    "/jobs": lists.jobs,
    "/job": job.job,
    SHARED: job.job,
    "/links": sharing.links,
    "/experiments": partial(lists.experiments, "experiment"),
    "/benchmarks": partial(lists.experiments, "benchmark"),
    "/experiment": experiment.experiment,
    "/benchmark": experiment.experiment,
    "/trial": trial.trial,
    "/new": _new,
    "/events": feed.events,
}
# What writes each file, and how the file's name ends.
DOWNLOADS = {
    "/download/trace": (downloads.trace, ".trace.json.gz"),
    "/download/capture": (downloads.capture, ".capture.zip"),
    "/download/log": (downloads.log, ".log"),
    "/download/trials": (downloads.trials, ".csv"),
    "/download/fleet": (fleet.as_csv, ".csv"),
    "/download/report": (downloads.report, ".html"),
}
ACTIONS: dict[str, Callable[[PageClient, Query], Awaitable[str]]] = {
    "/switch": actions.switch,
    "/share": sharing.share,
    "/withdraw": sharing.withdraw,
    "/tune": actions.tune,
    "/apply": actions.apply,
    "/pause": actions.pause,
    "/resume": actions.resume,
    "/stop": actions.stop,
    "/delete": actions.delete,
}

# The site serves nothing that is not here.
ACCESS: dict[tuple[str, str], Access] = {
    **{("GET", path): Access.VIEWER for path in (*PAGES, *DOWNLOADS, FEED)},
    **{("POST", path): Access.MEMBER for path in ACTIONS},
    ("GET", SHARED): Access.GUEST,
    ("GET", "/links"): Access.MEMBER,
    # Trials that a browser starts have no caller to run at, so they may run as the services' user.
    ("GET", "/new"): Access.ADMIN,
    ("POST", "/tune"): Access.ADMIN,
    ("POST", "/apply"): Access.ADMIN,
}
