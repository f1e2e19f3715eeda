"""The console in headless Chromium. Any script error, or request to another host, fails a test."""

import re
import uuid
from contextlib import closing
from urllib.parse import urlencode, urljoin, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.certificates import Authority
from tests.support.console import CONSOLE
from tests.support.ranks import finish, ranks
from tests.support.stack import Stack
from tests.support.tools import require_tool
from tests.support.waiting import PATIENCE_SECONDS
from trimtab_core import tls

pytestmark = pytest.mark.server
SCRIPT = "<script>alert(1)</script>"
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with chromium(require_tool("chromium")) as started:
        yield started


@pytest.fixture
def tab(stack, browser):
    address, problems = stack.address(CONSOLE, "http"), []

    def on_message(message):
        # Refusals are answers too, and Chromium logs each.
        if message.type == "error" and not re.search(r"status of 4\d\d", message.text):
            problems.append(message.text)

    def on_request(request):
        if urlsplit(request.url).netloc != address and not request.url.startswith("file:"):
            problems.append(request.url)

    def on_dialog(dialog):
        problems.extend([dialog.message] * (dialog.type != "confirm"))
        dialog.accept()

    with closing(browser.new_context(base_url=f"http://{address}")) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.on("console", on_message)
        page.on("pageerror", problems.append)
        page.on("request", on_request)
        page.on("dialog", on_dialog)
        yield page
    assert problems == []


@pytest.fixture
def page(tab, link):
    tab.goto(link)
    expect(tab.get_by_role("heading", name="Overview")).to_be_visible()
    assert urlsplit(tab.url)[2:] == ("/", "", "")
    return tab


def at(path, **query):
    return f"{path}?{urlencode(query)}"


def test_a_link_that_may_be_previewed_asks_for_a_click_and_a_sign_out_closes_other_tabs(tab, link):
    tab.set_extra_http_headers({"X-Forwarded-For": "192.0.2.1"})
    tab.goto(link)
    tab.get_by_role("button", name="Sign in").click()
    expect(tab.get_by_role("heading", name="Overview")).to_be_visible()
    events = tab.context.new_page()
    events.goto("/events")
    expect(events.get_by_role("heading", name="Events")).to_be_visible()
    tab.get_by_role("button", name="Sign out").click()
    expect(events.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_token_signs_in_at_the_page_that_was_asked_for_and_out_again(stack, tab):
    tab.goto("/jobs")
    token = tab.get_by_label("your token")
    token.fill("a guess")
    token.press("Enter")
    expect(token).to_have_accessible_description("This token cannot sign in: unknown token.")
    token.fill(stack.token())
    token.press("Enter")
    expect(tab.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    tab.get_by_role("button", name="Sign out").click()
    expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_member_shares_a_job_and_is_signed_out_by_a_revocation(stack, client, browser, tab):
    name = uuid.uuid4().hex[:8]
    stack.cli("run", "--name", job := f"{name}/train", "--", "true")
    tab.goto(at("/job", name=job))
    tab.get_by_label("your token").fill(stack.new_token("member", name, name=name))
    tab.keyboard.press("Enter")
    expect(tab.locator("#visitor")).to_have_text(f"{name} · member")
    tab.get_by_role("link", name="Share").click()
    tab.get_by_role("button", name="Make a link").click()
    expect(tab.locator("#made code")).to_contain_text("/shared?link=")
    with closing(browser.new_context()) as elsewhere:
        guest = elsewhere.new_page()
        guest.goto(tab.locator("#made code").inner_text())
        expect(guest.get_by_role("heading", level=1)).to_contain_text(job)
        expect(guest.get_by_role("button")).to_have_count(0)
        tab.get_by_role("button", name="Withdraw").click()
        expect(tab.get_by_role("button", name="Withdraw")).to_have_count(0)
        guest.reload()
        expect(guest.get_by_role("main")).to_contain_text("has been withdrawn")
    tab.get_by_role("link", name="Jobs").click()
    client.revoke_token(name)
    expect(tab.get_by_role("main")).to_contain_text(f"The token {name} has been revoked")


def test_a_switch_is_flipped_by_keyboard_on_a_live_job(stack, client, page, name):
    with ranks(stack, client, name, 2) as trainers:
        page.goto("/jobs")
        page.get_by_role("searchbox").fill(name)
        page.keyboard.press("Enter")
        page.wait_for_url(re.compile("q="))
        page.get_by_role("link", name=name).click()
        switch = page.get_by_role("switch", name="Forward")
        expect(switch).not_to_be_checked()
        switch.press("Space")
        expect(switch).to_be_checked()
        expect(page.locator("#acknowledgements")).to_contain_text("Applied by ranks 0-1.")
        expect(page.get_by_role("link", name="Timeline of all ranks")).to_be_visible()
        assert {span.name for span in client.spans(name)} == {"forward"}
        # The page has been redrawn since the key was pressed.
        expect(switch).to_be_focused()
        page.get_by_role("img", name="Step time by step").press("End")
        expect(page.locator("#reading")).to_have_text(re.compile(r"Steps? .*: .*s, longest"))
        for trainer in trainers:
            finish(trainer)
    expect(page.get_by_role("heading", level=1)).to_contain_text("Succeeded")


def test_a_change_is_made_over_tls(browser, name, tmp_path):
    files = tls.as_variables(Authority(tmp_path).issue("own"))
    with (
        Stack(tmp_path / "home", **files) as secure,
        # Chromium takes an authority only from the user's own store.
        closing(browser.new_context(ignore_https_errors=True)) as context,
    ):
        secure.cli("run", "--name", name, "--", "true")
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.goto(secure.json("console")["console_link"])
        page.goto(urljoin(page.url, at("/job", name=name)))
        (switch := page.get_by_role("switch", name="Forward")).click()
        expect(switch).to_be_checked()
        assert secure.json("trace", "show", name)["history"]
        assert [cookie["secure"] for cookie in context.cookies()] == [True]
        page.goto(urljoin(page.url, at("/events", type="switch")))
        expect(page.locator("#feed li", has_text=name)).to_have_count(1)


def test_an_experiment_is_made_from_the_form_and_watched_to_its_end(client, page, name, tmp_path):
    page.goto("/experiments")
    page.get_by_role("link", name="New experiment").click()
    script = "until test -e go; do sleep 0.1; done; echo qps={batch}"
    page.get_by_label("Command").fill(f"sh -c '{script}'")
    page.get_by_label("Parameters").fill("batch=6..1")
    page.get_by_label("Maximize").fill("qps")
    page.get_by_label("Name").fill(name)
    page.get_by_label("Working directory").fill(str(tmp_path))
    page.get_by_role("button", name="Start").click()
    parameters = page.get_by_label("Parameters")
    expect(parameters).to_have_accessible_description(re.compile("min 6 exceeds max 1"))
    expect(parameters).to_be_focused()
    parameters.fill("batch=1..6")
    page.get_by_role("button", name="Start").click()
    title = page.get_by_role("heading", level=1)
    expect(title).to_have_text(f"{name} Running")
    for button, state in (("Pause", "Paused"), ("Stop", "Stopped"), ("Resume", "Running")):
        page.get_by_role("button", name=button).click()
        expect(title).to_contain_text(state)
    (tmp_path / "go").touch()
    expect(title).to_contain_text("Succeeded")
    expect(page.locator("#importance")).to_contain_text(re.compile(r"batch\s*100%"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == client.experiment(name).reproduce
    assert "qps=6" in copied
    page.get_by_role("button", name="Delete").click()
    page.wait_for_url("/experiments")
    assert name not in [each.name for each in client.experiments()]


def test_markup_stays_text_on_every_page_and_all_fit_a_phone(stack, client, page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 720})
    page.goto(at("/events", type="job"))
    stack.cli("run", "--name", SCRIPT, "--", "sh", "-c", "exit 3", SCRIPT, status=3)
    expect(page.locator("#feed li", has_text=SCRIPT)).to_have_count(3)
    name = f"\"'><img src=x onerror=alert(1)>/{uuid.uuid4().hex * 4}"
    command = ["sh", "-c", 'echo "$0"; test {a} != 3 && echo y={a}', "{text}"]
    values = {"a": "1..6", "text": [SCRIPT]}
    tuned = client.tune(command, values, maximize="y", name=name, job=SCRIPT, confirmations=0)
    addresses = [
        "/",
        "/jobs",
        "/experiments",
        at("/job", name=SCRIPT),
        at("/experiment", name=name),
    ]
    addresses += [at("/trial", name=tuned.trials[0].name), at("/job", name=f"{SCRIPT}x")]
    for number, subject in enumerate((SCRIPT, name)):
        stack.cli("report", subject, "-o", file := tmp_path / f"{number}.html")
        addresses.append(file.as_uri())
    for address in addresses:
        page.goto(address)
        assert SCRIPT in page.locator("main").text_content(), address
        assert page.locator("main script, main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
        # Without its style sheet, a page has a serif font.
        assert "system-ui" in page.evaluate("getComputedStyle(document.body).fontFamily")
    page.goto(at("/trial", name=tuned.trials[0].name))
    expect(page.locator("#log pre")).to_contain_text(SCRIPT)
