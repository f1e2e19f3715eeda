"""Signing in, forged requests, foreign hosts, and a second replica."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from tests.support.console import CONSOLE, Visitor, replica
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError
from trimtab_console.settings import ConsoleSettings
from trimtab_core.access import sign_in
from trimtab_runtime.settings import load_settings


@pytest.fixture
def stranger(stack):
    return Visitor(stack.address(CONSOLE, "http"))


@pytest.fixture(scope="module")
def second(stack):
    """The address of a second console, which has names of its own."""
    flags = ("--console-url=https://Trimtab.test/", "--console-hosts=a.test, b.test")
    with replica(stack, *flags) as address:
        yield address


def is_traced(client, job):
    return any(switch.on for switch in client.trace_status(job).state.switches)


def test_nothing_is_shown_or_done_before_signing_in(stack, client, stranger, job):
    for path in ("/", "/jobs", "/job", "/events/stream", "/download/report", "/nowhere"):
        answer = stranger.get(path, name=job, kind="job")
        assert (answer.status, job in answer.text) == (401, False)
        assert "trimtab console" in answer.text
    assert stranger.post("/switch", name=job, on="true").status == 401
    for role in ("trainer", "reader"):
        bearer = {"Authorization": f"Bearer {stack.token(role)}"}
        assert stranger.get("/jobs", bearer).status == 403
        assert stranger.post("/sign-in", token=stack.token(role)).status == 401
    assert not is_traced(client, job)


def test_only_a_fresh_link_of_this_home_signs_in(stack, stranger, link):
    token = stack.token()
    assert token not in link
    expiry, signed = link.partition("code=")[2].split("-")
    for code in (
        sign_in.issue(token, sign_in.LINK, -5),
        sign_in.issue(stack.token("reader"), sign_in.LINK, 60),
        f"9{expiry}-{signed}",
        "ü-ü",
    ):
        answer = stranger.get("/sign-in", code=code)
        assert (answer.status, answer.headers["Set-Cookie"]) == (401, None)
    cookie = stranger.get("/sign-in", code=f"{expiry}-{signed}").headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=Lax"} <= set(cookie.split("; "))
    # A cookie that leaked to another port cannot be traded for the key.
    session = cookie.partition(";")[0].partition("=")[2]
    assert stranger.get("/sign-in", code=session).status == 401


def test_a_link_works_once_and_a_session_ends_on_every_replica(stack, second, stranger, name):
    code = stack.json("console")["console_link"].partition("code=")[2]
    with replica(stack) as address, ThreadPoolExecutor() as pool:
        visitors = [stranger, Visitor(address)] * 3
        answers = list(pool.map(lambda visitor: visitor.get("/sign-in", code=code), visitors))
        assert sorted(answer.status for answer in answers) == [303, *[401] * 5]
        (cookie,) = filter(None, (answer.headers["Set-Cookie"] for answer in answers))
        session = {"Cookie": cookie.partition(";")[0]}
        with closing(HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", f"/events/stream?name={quote(name)}", headers=session)
            feed = connection.getresponse()
            assert feed.status == 200
            stranger.post("/sign-out", session)
            stack.cli("run", "--name", name, "--", "true")
            assert b"job.started" not in feed.read()
    assert "has been used" in Visitor(second).post("/sign-in", code=code).json["error"]
    assert Visitor(second, session).get("/jobs").status == 401
    assert stranger.get("/jobs", session).status == 401


def test_a_preview_gets_no_session_and_leaves_the_link_unused(second, link):
    code = link.partition("code=")[2]
    visitor = Visitor(second)
    for headers in (
        {"User-Agent": "Slackbot-LinkExpanding 1.0"},
        {"Sec-Purpose": "prefetch;prerender"},
        {"Host": "a.test", "User-Agent": "Mozilla/5.0"},
    ):
        answer = visitor.get("/sign-in", headers, code=code)
        assert (answer.status, answer.headers["Set-Cookie"]) == (200, None)
    assert visitor.post("/sign-in", code=code).json["key"]


def test_signing_in_again_ends_the_browsers_former_session(stack, stranger, link):
    stranger.sign_in(link)
    assert stranger.post("/sign-in", token=stack.token()).status == 200
    assert stranger.get("/jobs").status == 401


def test_without_the_record_only_known_sessions_go_on_and_a_sign_out_follows(
    stack, second, stranger, link
):
    stranger.sign_in(link)
    unused = sign_in.issue(stack.token(), sign_in.LINK, 600)
    other = Visitor(second, stranger.headers)
    with stack.without("switch-service"):
        assert "switch-service" in stranger.page("/")
        assert other.get("/").status == 401
        assert "Paste your token" in other.post("/sign-in", code=unused).json["error"]
        stranger.post("/sign-out")
        assert stranger.get("/").status == 401
    visitor = Visitor(second)
    wait_for(lambda: visitor.post("/sign-in", code=unused).status == 200)
    wait_for(lambda: other.get("/").status == 401)


def test_a_change_needs_the_key_and_our_own_origin(client, stranger, link, job):
    key = {"X-Trimtab-Key": stranger.sign_in(link)}
    for headers in (
        {},
        {"X-Trimtab-Key": "0" * 32},
        key | {"Origin": "http://elsewhere.test"},
        key | {"Origin": "http://127.0.0.1:1"},
        key | {"Origin": "null"},
        key | {"Sec-Fetch-Site": "same-site"},
    ):
        assert stranger.post("/switch", headers, name=job, on="true").status == 403
    assert stranger.get("/switch", key, name=job, on="true").status == 404
    assert not is_traced(client, job)
    ours = key | {"Origin": f"http://{stranger.address}", "Sec-Fetch-Site": "same-origin"}
    assert stranger.post("/switch", ours, name=job, on="true").status == 200
    assert is_traced(client, job)
    assert stranger.post("/sign-out", {"Origin": "null"}).status == 403
    assert "Max-Age=0" in stranger.post("/sign-out").headers["Set-Cookie"]


def test_a_foreign_host_header_is_refused_even_with_the_token(admin):
    for host in ("elsewhere.test", "127.0.0.1.elsewhere.test", "elsewhere.test@127.0.0.1", "["):
        answer = admin.get("/jobs", {"Host": host})
        assert answer.status in (400, 403)
    assert "TRIMTAB_CONSOLE_HOSTS" in admin.get("/sign-in", {"Host": "elsewhere.test"}).text
    assert admin.get("/readyz", {"Host": "elsewhere.test"}).status == 200
    policy = admin.get("/jobs", {"Host": "localhost:1"}).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_a_replica_takes_the_session_and_the_names_that_it_is_given(
    stack, second, stranger, link, job
):
    key = {"X-Trimtab-Key": stranger.sign_in(link)}
    other = Visitor(second, stranger.headers)
    assert job in other.get("/jobs", {"Host": "b.test:80"}).text
    assert other.get("/jobs", {"Host": "c.test"}).status == 403
    proxied = key | {"Origin": "https://trimtab.test"}
    assert other.post("/switch", proxied, name=job, on="true").status == 200
    signed = other.post("/sign-in", {"Host": "trimtab.test"}, token=stack.token())
    assert "Secure" in signed.headers["Set-Cookie"]


def test_a_page_does_not_wait_for_a_frozen_service(stack, admin):
    with replica(stack, "--console-patience-seconds=1") as address, stack.frozen("brain-service"):
        assert "brain-service did not answer in time" in Visitor(address, admin.headers).page("/")


@pytest.mark.parametrize(
    "flag", ["--console-url=trimtab.test", "--console-url=http://a.test/b", "--console-hosts=a:80"]
)
def test_a_bad_address_is_named(flag):
    with pytest.raises(InvalidInputError, match="TRIMTAB_CONSOLE_"):
        load_settings(ConsoleSettings, CONSOLE, [flag])


@pytest.mark.parametrize(
    ("secret", "rules", "complaint"),
    [
        ("short", "[]", "SECRET: must have 16"),
        ("", '[{"group": "a", "role": "admin"}]', "ROLES: needs TRIMTAB_CONSOLE_PROXY_SECRET"),
        ("s" * 16, '[{"group": "a", "role": "viewer"}]', "ROLES: .* other roles need some"),
        ("s" * 16, '[{"role": "admin"}]', "ROLES: each rule needs either a user or a group"),
        ("s" * 16, "a=admin", "write it as JSON"),
    ],
)
def test_a_proxy_that_is_set_up_wrongly_stops_the_start(monkeypatch, secret, rules, complaint):
    monkeypatch.setenv("TRIMTAB_CONSOLE_PROXY_SECRET", secret)
    monkeypatch.setenv("TRIMTAB_CONSOLE_PROXY_ROLES", rules)
    with pytest.raises(InvalidInputError, match=complaint):
        load_settings(ConsoleSettings, CONSOLE, [])
