"""What is public can be found in the manual."""

import re

import typer

import trimtab
from tests.support import ROOT
from trimtab_cli.__main__ import make_app


def missing_from(page, names):
    assert names
    text = (ROOT / "docs" / page).read_text()
    return sorted(name for name in names if f"`{name}`" not in text)


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_every_command_is_listed():
    assert missing_from("cli.md", typer.main.get_command(make_app()).commands) == []


def test_both_clients_have_every_method_and_each_is_listed():
    assert public_names(trimtab.Client) == public_names(trimtab.AsyncClient)
    assert missing_from("sdk.md", public_names(trimtab.Client)) == []


def test_every_grpc_service_is_listed():
    services = []
    for file in (ROOT / "protos").rglob("*.proto"):
        text = file.read_text()
        package = re.findall(r"^package (\S+);", text, re.MULTILINE)
        for service in re.findall(r"^service (\w+)", text, re.MULTILINE):
            services.append(".".join([*package, service]))
    assert missing_from("api.md", services) == []
