"""Settings from flags, variables and files."""

from contextlib import nullcontext

import pytest

from trimtab.errors import InvalidInputError, UnauthenticatedError
from trimtab_core.access.roles import Role
from trimtab_runtime.access.rules import HARMLESS
from trimtab_runtime.access.tokens import Credentials
from trimtab_runtime.settings import ServiceSettings, load_settings

REQUIRED = {
    "TRIMTAB_MONGO_URL": "mongodb://user:hunter2@127.0.0.1",
    "TRIMTAB_NATS_URL": "nats://127.0.0.1",
    "TRIMTAB_GRPC_PORT": "1",
    "TRIMTAB_HTTP_PORT": "2",
}


@pytest.fixture
def variables(monkeypatch):
    for variable, value in REQUIRED.items():
        monkeypatch.setenv(variable, value)
    return monkeypatch


def test_a_flag_wins_over_a_variable(variables):
    settings = load_settings(ServiceSettings, "test", ["--grpc-port", "7"])
    assert (settings.grpc_port, settings.http_port) == (7, 2)
    assert "hunter2" not in repr(settings)


def test_a_url_may_come_from_a_file_and_end_with_a_line_break(variables, tmp_path):
    variables.setenv("TRIMTAB_NATS_URL", "nats://127.0.0.1:1\n")
    variables.delenv("TRIMTAB_MONGO_URL")
    variables.setenv("TRIMTAB_MONGO_URL_FILE", str(tmp_path / "url"))
    with pytest.raises(InvalidInputError, match="TRIMTAB_MONGO_URL_FILE: cannot read"):
        load_settings(ServiceSettings, "test", [])
    (tmp_path / "url").write_text("mongodb://127.0.0.1:2\n")
    settings = load_settings(ServiceSettings, "test", [])
    assert settings.nats_url.get_secret_value() == "nats://127.0.0.1:1"
    assert settings.mongo_url.get_secret_value() == "mongodb://127.0.0.1:2"


def test_bad_settings_are_all_named_and_never_quoted(variables):
    variables.setenv("TRIMTAB_MONGO_URL", "postgres://user:hunter2@127.0.0.1")
    with pytest.raises(InvalidInputError, match=r"HTTP_PORT: .*MONGO_URL: must start") as error:
        load_settings(ServiceSettings, "test", ["--http-port", "70000"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "is_open"),
    [
        ([], True),
        (["--listen-host", "0.0.0.0"], False),
        (["--listen-host", "::1"], True),
        (["--listen-host", "0.0.0.0", "--open-compatible-apis"], True),
    ],
)
async def test_upstreams_apis_are_open_on_loopback_or_by_a_setting(
    make_tokens, variables, flags, is_open
):
    settings = load_settings(ServiceSettings, "test", flags)
    tokens = make_tokens(allow_open=settings.allows_open_apis)
    tokens.check(Credentials(f"Bearer {tokens.of(Role.TRAINER)}"), HARMLESS)
    with nullcontext() if is_open else pytest.raises(UnauthenticatedError):
        await tokens.admit(Credentials(None), HARMLESS, None, "/")
