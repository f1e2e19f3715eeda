from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trimtab_core.access.sign_in import CONSOLE_PORT
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_namespace
from trimtab_runtime.settings import Port, ProcessSettings

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVERY_ADDRESS = ("0.0.0.0", "::")
_SHORTEST_SECRET = 16


class ProxyRule(BaseModel):
    """Gives one user or one group of a sign-in proxy a role in some namespaces, or in "*"."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    role: Literal["viewer", "member", "admin"]
    user: str | None = Field(None, min_length=1)
    group: str | None = Field(None, min_length=1)
    namespaces: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.user is None) == (self.group is None):
            raise ValueError("each rule needs either a user or a group")
        if bool(self.namespaces) == (self.role == "admin"):
            raise ValueError('an admin takes no namespaces, and other roles need some, or ["*"]')
        try:
            for namespace in set(self.namespaces) - {"*"}:
                check_namespace(namespace, "namespaces")
        except InvalidInputError as error:
            raise ValueError(str(error)) from None
        return self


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
    console_proxy_secret: SecretStr = Field(
        SecretStr(""), description="Turns on trust in the sign-in proxy that sends this secret."
    )
    console_proxy_user_header: str = Field(
        "X-Forwarded-Email", description="The header in which that proxy names the user."
    )
    console_proxy_roles: list[ProxyRule] = Field(
        [], description="The roles and namespaces of that proxy's users and groups."
    )

    @field_validator("console_proxy_secret")
    @classmethod
    def _check_secret(cls, secret: SecretStr) -> SecretStr:
        text = secret.get_secret_value().strip()
        if 0 < len(text) < _SHORTEST_SECRET:
            raise ValueError(f"must have {_SHORTEST_SECRET} or more characters")
        return SecretStr(text)

    @field_validator("console_proxy_roles")
    @classmethod
    def _check_rules(cls, rules: list[ProxyRule], others: ValidationInfo) -> list[ProxyRule]:
        if rules and others.data.get("console_proxy_secret") == SecretStr(""):
            raise ValueError("needs TRIMTAB_CONSOLE_PROXY_SECRET, by which the proxy is known")
        return rules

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
