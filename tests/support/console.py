"""Plain HTTP to the console, with no redirect followed and no header but those given."""

import http.client
import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests.support.stack import TRIMTAB
from tests.support.waiting import wait_for
from trimtab_cli.local.health import service_checks
from trimtab_cli.local.ports import HOST, PortChoice, Ports

CONSOLE = "trimtab-console"


@contextmanager
def replica(stack, *flags, env=None):
    """One more console on the same services. Yields its address."""
    with closing(Ports(PortChoice.FREE)) as ports:
        address = f"{HOST}:{(port := ports.reserve(0, CONSOLE))}"
        with stack.spawn(Path(TRIMTAB).with_name(CONSOLE), "--http-port", port, *flags, env=env):
            wait_for(lambda: service_checks(address))
            yield address


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)


class Visitor:
    def __init__(self, address, headers=None):
        self.address, self.headers = address, headers or {}

    @classmethod
    def admin(cls, stack):
        return cls(stack.address(CONSOLE, "http"), {"Authorization": f"Bearer {stack.token()}"})

    def sign_in(self, link):
        """Keep the cookie, and return the key for changes."""
        answer = self.get(f"/sign-in?{urlsplit(link).query}")
        self.headers["Cookie"] = answer.headers["Set-Cookie"].partition(";")[0]
        return answer.headers["Location"].removeprefix("/#key=")

    def get(self, path, /, headers=None, **query):
        return self._ask("GET", f"{path}?{urlencode(query)}" if query else path, None, headers)

    def post(self, path, headers=None, **form):
        kind = {"Content-Type": "application/x-www-form-urlencoded"}
        return self._ask("POST", path, urlencode(form), kind | (headers or {}))

    def send(self, path, body, headers=None):
        return self._ask("POST", path, body, headers)

    def page(self, path, /, **query):
        answer = self.get(path, **query)
        assert answer.status == 200, answer.text
        return answer.text

    def first_event(self, name):
        with closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            query = urlencode({"name": name, "type": "job.started"})
            connection.request("GET", f"/events/stream?{query}", headers=self.headers)
            lines = map(bytes.decode, connection.getresponse())
            return next(line for line in lines if line.startswith("data:"))

    def _ask(self, method, path, body, headers):
        with closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
