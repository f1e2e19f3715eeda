"""Headless Chromium, which can reach nothing but loopback."""

import os
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium(program):
    """No event loop can run in this thread while it is open."""
    with sync_playwright() as playwright:
        # As root, Chromium starts only without its sandbox.
        options = {"args": list(_FLAGS), "chromium_sandbox": os.geteuid() != 0}
        with closing(playwright.chromium.launch(executable_path=program, **options)) as browser:
            yield browser
