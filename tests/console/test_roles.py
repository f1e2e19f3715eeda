"""Tries every route of the console as every kind of visitor, within and across namespaces.

The cases come from the console's own table of routes, so a new route fails until it is in CASES.
"""

import asyncio
import base64
import gzip
import io
import re
import uuid
import zipfile
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

from tests.manifests.cpe.manifests import benchmark
from tests.support.console import CONSOLE, Visitor, replica
from tests.support.reports import MadeUpRank, linked
from tests.support.waiting import wait_for
from trimtab_console import routes
from trimtab_core.access import sign_in, token_text
from trimtab_protos.trimtab.collector import v1 as collector

PROXY_SECRET = "a secret that only the proxy has"
READERS = {"viewer", "member", "proxied", "admin"}
MEMBERS = {"member", "proxied", "admin"}
FORM = {"command": "true", "parameters": "a=1", "maximize": "y", "trials": "1"}


@dataclass
class Team:
    """Every name, host, command and log of a team holds its `mark`, and no other team's does."""

    mark: str = field(default_factory=lambda: f"m{uuid.uuid4().hex[:10]}")
    trial: str = ""
    rank: MadeUpRank | None = None

    @property
    def namespace(self):
        return f"team{self.mark}"

    def __getattr__(self, kind):
        return f"{self.namespace}/{kind}"

    @property
    def secret(self):
        """Unlike a name, no request holds this, so no answer can merely repeat it."""
        return self.mark[::-1]


@dataclass(frozen=True)
class Case:
    roles: set[str]
    # The query or form about a team's thing. A route that lists everything has none.
    about: object = None
    # What an entitled visitor must find of the team in the answer.
    shows: str = "secret"


def named(kind, /, **more):
    return lambda team: {"name": getattr(team, kind), **more}


CASES = {
    ("GET", "/"): Case(READERS, shows="namespace"),
    ("GET", "/nodes"): Case(READERS),
    ("GET", "/fleet"): Case(READERS, shows="namespace"),
    ("GET", "/download/fleet"): Case(READERS, shows="namespace"),
    ("GET", "/jobs"): Case(READERS, shows="job"),
    ("GET", "/experiments"): Case(READERS, shows="search"),
    ("GET", "/benchmarks"): Case(READERS, shows="bench"),
    ("GET", "/events"): Case(READERS, shows=""),
    ("GET", "/events/stream"): Case(READERS, named("job", type="job.started")),
    ("GET", "/job"): Case(READERS, named("job")),
    ("GET", "/shared"): Case({"guest"}, named("job")),
    ("GET", "/links"): Case(MEMBERS, named("job"), shows="job"),
    ("GET", "/experiment"): Case(READERS, named("search")),
    ("GET", "/benchmark"): Case(READERS, named("bench"), shows="bench"),
    ("GET", "/trial"): Case(READERS, named("trial")),
    ("GET", "/new"): Case({"admin"}, shows=""),
    ("GET", "/download/trace"): Case(READERS, named("job")),
    ("GET", "/download/capture"): Case(READERS, lambda team: {"id": team.mark}),
    ("GET", "/download/log"): Case(READERS, named("trial")),
    ("GET", "/download/trials"): Case(READERS, named("search")),
    ("GET", "/download/report"): Case(READERS, named("job", kind="job")),
    ("POST", "/switch"): Case(MEMBERS, named("job", on="true"), shows=""),
    ("POST", "/share"): Case(MEMBERS, named("job"), shows="job"),
    # These get as far as finding that there is no such link, or that the search has ended.
    ("POST", "/withdraw"): Case(MEMBERS, named("job", id="none"), shows=""),
    ("POST", "/pause"): Case(MEMBERS, named("search"), shows=""),
    ("POST", "/stop"): Case(MEMBERS, named("search"), shows=""),
    ("POST", "/resume"): Case(MEMBERS, named("none"), shows=""),
    ("POST", "/delete"): Case(MEMBERS, named("none"), shows=""),
    ("POST", "/tune"): Case({"admin"}, named("new", **FORM), shows=""),
    ("POST", "/apply"): Case({"admin"}, lambda team: {"manifests": "a: ]"}, shows=""),
}


async def report_a_run(stack, team):
    with linked(stack, collector.ReportsStub) as reports:
        rank = MadeUpRank(reports, team.job, age_seconds=20)
        member = collector.Member(rank.id, 0, True, host=team.secret)
        await reports.join(collector.JoinRequest(team.job, rank.run_id, member, [team.secret]))
        report = rank.next_report([1] * 10)
        spans = report.batch.spans
        spans.labels.add(name=team.secret, switch="FP")
        spans.label.append(0)
        for column in (spans.step, spans.start_ns, spans.duration_ns, spans.thread):
            column.append(1)
        await reports.report(report)
        chunk = collector.CaptureChunk(team.mark, rank.id, data=team.secret.encode(), last=True)
        await reports.upload_capture(chunk)
    team.rank = rank


async def report_again(stack, team):
    with linked(stack, collector.ReportsStub) as team.rank.reports:
        await team.rank.report([1])


@pytest.fixture(scope="module")
def teams(stack):
    """Ours and theirs, each with a running job, a search and a benchmark."""
    both = Team(), Team()
    with stack.client() as client:
        for team in both:
            values, script = {"a": [team.secret]}, ["echo", "y=1", "{a}"]
            done = client.tune(script, values, maximize="y", name=team.search, confirmations=0)
            team.trial = done.trials[0].name
            Visitor.admin(stack).post("/apply", manifests=benchmark(team.bench))
            client.wait_for_experiment(team.bench)
        for team in both:
            asyncio.run(report_a_run(stack, team))
        names = {team.namespace for team in both}
        wait_for(lambda: names <= {row.name for row in client.fleet().rows})
        yield both
        for team in both:
            client.delete_job(team.job)


def signed_in(stack, token):
    visitor = Visitor(stack.address(CONSOLE, "http"))
    link = stack.json("console", env={"TRIMTAB_TOKEN": token})["console_link"]
    visitor.headers["X-Trimtab-Key"] = visitor.sign_in(link)
    return visitor


def code_of(link):
    return urlsplit(link).query.removeprefix("link=")


@pytest.fixture(scope="module")
def behind_proxy(stack, teams):
    ours, theirs = (team.namespace for team in teams)
    rules = (
        f'[{{"group": "ours", "role": "member", "namespaces": ["{ours}"]}},'
        f' {{"group": "theirs", "role": "viewer", "namespaces": ["{theirs}"]}},'
        ' {"user": "root@a.test", "role": "admin"}]'
    )
    settings = {"TRIMTAB_CONSOLE_PROXY_SECRET": PROXY_SECRET, "TRIMTAB_CONSOLE_PROXY_ROLES": rules}
    with replica(stack, env=settings) as address:
        yield address


def proxied(address, user, groups, secret=PROXY_SECRET):
    headers = {"X-Forwarded-Email": user, "X-Forwarded-Groups": groups, "X-Trimtab-Key": "none"}
    return Visitor(address, headers | {"X-Trimtab-Proxy-Secret": secret})


@pytest.fixture(scope="module")
def visitors(stack, teams, behind_proxy):
    """Each with what it adds to every query."""
    address, ours = stack.address(CONSOLE, "http"), teams[0]
    code = code_of(stack.json("share", ours.job)["link"])

    def bearing(token):
        return Visitor(address, {"Authorization": f"Bearer {token}"})

    return {
        "nobody": (Visitor(address), {}),
        "not the proxy": (proxied(behind_proxy, "root@a.test", "ours", "a guess"), {}),
        "proxy that is not trusted": (proxied(address, "root@a.test", "ours"), {}),
        "proxied without a role": (proxied(behind_proxy, "eve@a.test", "others"), {}),
        "guest": (bearing(code), {"link": code}),
        "reader": (bearing(stack.token("reader")), {}),
        "trainer": (bearing(stack.new_token("trainer", ours.namespace)), {}),
        "viewer": (signed_in(stack, stack.new_token("viewer", ours.namespace)), {}),
        "member": (signed_in(stack, stack.new_token("member", ours.namespace)), {}),
        "proxied": (proxied(behind_proxy, "ada@a.test", "others,ours"), {}),
        "admin": (bearing(stack.new_token("admin")), {}),
    }


def first_of_feed(visitor, query):
    """A refusal may come as the status, or as the feed's first event."""
    with closing(HTTPConnection(visitor.address, timeout=120)) as connection:
        connection.request("GET", f"{routes.FEED}?{urlencode(query)}", headers=visitor.headers)
        if (feed := connection.getresponse()).status != 200:
            return feed.status, feed.read().decode()
        kind = next(line for line in feed if line.startswith(b"event:"))
        return (200 if b"row" in kind else 403), feed.readline().decode()


def ask(visitor, method, path, fields):
    """The status, and all the text in the answer."""
    if path == routes.FEED:
        return first_of_feed(visitor, fields)
    answer = visitor.get(path, **fields) if method == "GET" else visitor.post(path, **fields)
    body = answer.body
    if body.startswith(b"\x1f\x8b"):
        body = gzip.decompress(body)
    elif body.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(body))
        body = b"".join(map(archive.read, archive.namelist()))
    return answer.status, body.decode()


@pytest.mark.parametrize(("method", "path"), sorted(routes.ACCESS))
def test_a_route_shows_each_of_its_roles_only_their_own(stack, teams, visitors, method, path):
    case, (ours, theirs) = CASES[method, path], teams
    for team in teams:
        # A silent job would count as lost, and leave the lists of what is running.
        asyncio.run(report_again(stack, team))
    for role, (visitor, extra) in visitors.items():
        status, text = ask(visitor, method, path, (case.about or (lambda _: {}))(ours) | extra)
        if role not in case.roles:
            assert status in ((404,) if path == routes.SHARED else (401, 403)), (role, text)
            assert ours.secret not in text, role
            continue
        assert status in ((200,) if method == "GET" else (200, 400, 404, 409)), (role, text)
        assert "is not answering" not in text, (role, text)
        if role == "admin":
            continue
        assert not case.shows or getattr(ours, case.shows) in text, (role, text)
        assert theirs.mark not in text, role
        assert theirs.secret not in text, role
        if case.about:
            status, text = ask(visitor, method, path, case.about(theirs) | extra)
            # A link shows its own job, whatever name is asked for.
            assert status in ((200,) if role == "guest" else (403, 404)), (role, text)
            assert method == "GET" or status == 403, (role, text)
            assert theirs.secret not in text, role


def test_every_case_is_of_a_route():
    assert CASES.keys() == routes.ACCESS.keys()


def test_searches_and_the_whole_feed_keep_to_the_namespace(teams, visitors):
    (ours, theirs), (viewer, _) = teams, visitors["viewer"]
    for path in ("/jobs", "/experiments", "/benchmarks"):
        assert f"name={ours.namespace}/" in viewer.page(path, q=ours.namespace)
        assert f"name={theirs.namespace}/" not in viewer.page(path, q=theirs.namespace)
    # Other teams' events came first.
    assert ours.namespace in first_of_feed(viewer, {})[1]
    assert theirs.secret not in viewer.get("/job", name=ours.job, run=theirs.rank.run_id).text
    assert ours.secret in viewer.page("/job", name="job")


@pytest.mark.parametrize("role", ["guest", "viewer", "member"])
def test_pages_offer_only_what_the_role_may_do(teams, visitors, role):
    (visitor, extra), offered = visitors[role], set()
    for (method, path), case in CASES.items():
        if method == "GET" and role in case.roles and path in routes.PAGES:
            page = visitor.page(path, **(case.about(teams[0]) if case.about else {}), **extra)
            offered |= {("GET", to) for to in re.findall(r'<a [^>]*href="(/[^"?#]*)', page)}
            offered |= {("POST", to) for to in re.findall(r'"post" action="([^"]*)', page)}
    offered.discard(("POST", "/sign-out"))
    assert {route for route in offered if role not in CASES[route].roles} == set()
    assert ({("POST", "/switch"), ("POST", "/delete")} <= offered) == (role == "member")


def test_a_proxys_user_changes_only_where_a_member_and_under_their_own_name(
    client, teams, behind_proxy
):
    (ours, theirs), grace = teams, proxied(behind_proxy, "grace@a.test", "ours, theirs")
    assert 'action="/switch"' not in grace.page("/job", name=theirs.job)
    assert grace.post("/switch", name=theirs.job, on="true").status == 403
    assert grace.post("/switch", name=ours.job, on="false").status == 200
    assert "grace@a.test" in client.trace_status(ours.job).state.changed_by
    (change,) = [each for each in client.changes(token="grace@a.test") if each.outcome == "done"]
    assert (change.method, change.subject) == ("SetSwitches", ours.job)
    # A form on another site would come through the proxy, but with no header of its own.
    del grace.headers["X-Trimtab-Key"]
    assert grace.post("/switch", name=ours.job, on="true").status == 403
    # oauth2-proxy's --basic-auth-password.
    password = {
        "Authorization": f"Basic {base64.b64encode(f'root:{PROXY_SECRET}'.encode()).decode()}"
    }
    root = Visitor(behind_proxy, {"X-Forwarded-Email": "root@a.test", **password})
    assert "Sign out" not in root.page("/new")


def test_a_revocation_ends_the_session_its_feed_and_its_links(stack, client, teams, name):
    ours, name = teams[0], name.replace("/", "-")
    token = stack.new_token("member", ours.namespace, name=name)
    member, stranger = signed_in(stack, token), Visitor(stack.address(CONSOLE, "http"))
    unused = stack.json("console", env={"TRIMTAB_TOKEN": token})["console_link"]
    code = member.post("/share", name=ours.job).json["next"].partition("#link=")[2]
    assert ours.secret in stranger.page("/shared", link=code)
    with closing(HTTPConnection(member.address, timeout=120)) as connection:
        connection.request("GET", routes.FEED, headers=member.headers)
        feed = connection.getresponse()
        client.revoke_token(name)
        feed.read()
    wait_for(lambda: "has been revoked" in stranger.post("/sign-in", token=token).text)
    refusal = member.get("/jobs")
    assert (refusal.status, "has been revoked" in refusal.text) == (401, True)
    assert stranger.get(f"/sign-in?{urlsplit(unused).query}").status == 401
    assert stranger.get("/shared", link=code).status == 404


def test_a_session_ends_when_its_token_expires(stack, client, teams, name):
    made = client.create_token(name[5:], "viewer", [teams[0].namespace], lifetime_seconds=3)
    code = sign_in.issue(stack.token(), sign_in.SESSION, 600, token_text.digest(made.token))
    cookie = f"trimtab-{sign_in.signature(stack.token(), 'cookie')[:8]}={code}"
    viewer = Visitor(stack.address(CONSOLE, "http"), {"Cookie": cookie})
    wait_for(lambda: "has expired" in viewer.get("/jobs").text)


def test_a_token_that_cannot_sign_in_gets_an_error_and_no_link(stack):
    for token, reason in (
        (stack.token("trainer"), "cannot sign in"),
        (stack.new_token("trainer", uuid.uuid4().hex), "role trainer"),
        ("not-a-token-of-this-home", "unknown token"),
    ):
        done = stack.cli("console", env={"TRIMTAB_TOKEN": token}, status=1)
        assert (done.stdout, reason in done.stderr) == ("", True), done.stderr


def test_a_link_ends_when_it_expires_is_withdrawn_or_its_job_is_deleted(stack, client, job, teams):
    stranger = Visitor(stack.address(CONSOLE, "http"))
    kept, withdrawn, brief = (stack.json("share", job, "--expires", t) for t in ("1h", "1h", "1s"))

    def status(made, **query):
        return stranger.get("/shared", link=code_of(made["link"]), **query).status

    stack.cli("share", job, "--withdraw", withdrawn["id"])
    wait_for(lambda: status(brief) == 404)
    assert (status(kept), status(withdrawn), status(kept, run=teams[0].rank.run_id)) == (
        200,
        404,
        404,
    )
    (listed,) = stack.json("share", job, "--list")
    assert (listed["id"], listed["code"]) == (kept["id"], "")
    assert "90 days" in stack.cli("share", job, "--expires", "91d", status=2).stderr
    client.delete_job(job)
    stack.cli("run", "--name", job, "--", "true")
    assert status(kept) == 404
