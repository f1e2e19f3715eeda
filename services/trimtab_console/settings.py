from urllib.parse import urlsplit

from pydantic import Field, field_validator

from trimtab_core.access.sign_in import CONSOLE_PORT
from trimtab_runtime.settings import Port, ProcessSettings

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVERY_ADDRESS = ("0.0.0.0", "::")


class ConsoleSettings(ProcessSettings):
    http_port: Port = Field(CONSOLE_PORT, description="The port for pages, health and metrics.")
    console_url: str = Field(
        "", description="The address that browsers use, such as https://trimtab.example.com."
    )
    console_hosts: str = Field(
        "",
        description="Further host names that browsers may use, separated by commas. Loopback, "
        "the listen address and the host of the console's URL are always allowed.",
    )
    console_patience_seconds: float = Field(
        5, gt=0, description="How long a page waits for a service before it shows without it."
    )

    @field_validator("console_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url := url.rstrip("/"))
        if url and not (parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError("must start with http:// or https:// and name a host")
        if url and url != f"{parts.scheme}://{parts.netloc}":
            raise ValueError("must have no path; give the console a host name of its own")
        return url.lower()

    @field_validator("console_hosts")
    @classmethod
    def _check_hosts(cls, hosts: str) -> str:
        if any("/" in host or "*" in host or host.count(":") == 1 for host in hosts.split(",")):
            raise ValueError("must be plain host names, with no scheme, port or wildcard")
        return hosts

    @property
    def allowed_hosts(self) -> frozenset[str]:
        named = [self.listen_host, urlsplit(self.console_url).hostname or ""]
        hosts = (host.strip(" []").lower() for host in (*named, *self.console_hosts.split(",")))
        return frozenset({*LOOPBACK, *hosts} - {"", *_EVERY_ADDRESS})
