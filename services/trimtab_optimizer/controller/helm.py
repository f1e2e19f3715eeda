"""Runs Helm, if the image has it. A password reaches it only on its standard input."""

import asyncio
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from trimtab_core.errors import AlreadyExistsError, InvalidInputError, WrongStateError

# No name of this form can be taken for a flag or a path.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_INHERITED = ("PATH", "HOME", "KUBECONFIG", "KUBERNETES_SERVICE_", "SSL_CERT_")
_SECONDS = 360


@dataclass(frozen=True)
class Chart:
    name: str
    url: str
    release: str
    namespace: str
    user: str
    values: str


def read_chart(helm: Mapping[str, str], namespace: str) -> Chart:
    release = helm.get("release") or f"{helm['entity']}-release"
    names = {"helm.entity": helm["entity"], "helm.release": release, "namespace": namespace}
    for field, name in names.items():
        if not _NAME.fullmatch(name):
            raise InvalidInputError(
                f"spec.deploySpec.{field}: {name[:60]!r} must be letters, digits and . _ -"
            )
    user, values = helm.get("user", ""), helm.get("valuesYaml", "")
    return Chart(helm["entity"], helm["url"], release, namespace, user, values)


async def check_free(chart: Chart, owner: str) -> None:
    """A release that someone else made is not ours to upgrade, nor later to uninstall."""
    listing = ["list", "--short", f"--namespace={chart.namespace}"]
    with TemporaryDirectory(prefix="helm-") as home:
        every = await _helm(home, *listing)
        ours = await _helm(home, *listing, f"--selector={_mark(owner)}")
    if chart.release in set(every.split()) - set(ours.split()):
        raise AlreadyExistsError(
            f"spec.deploySpec.helm.release: {chart.release} was installed by someone else; "
            "uninstall it, choose another name, or leave out `helm` to use it as it is"
        )


async def install(chart: Chart, password: str, owner: str) -> None:
    login = [f"--username={chart.user}", "--password-stdin"] if chart.user else []
    with TemporaryDirectory(prefix="helm-") as home:
        Path(home, "values.yaml").write_text(chart.values)
        await _helm(home, "repo", "add", "source", chart.url, *login, password=password)
        await _helm(
            home,
            *("upgrade", "--install", chart.release, f"source/{chart.name}"),
            f"--namespace={chart.namespace}",
            f"--labels={_mark(owner)}",
            "--values=values.yaml",
        )


async def uninstall(namespace: str, release: str) -> None:
    with TemporaryDirectory(prefix="helm-") as home:
        await _helm(home, "uninstall", release, f"--namespace={namespace}", "--ignore-not-found")


def _mark(owner: str) -> str:
    return f"trimtab-operator={hashlib.sha256(owner.encode()).hexdigest()[:32]}"


async def _helm(home: str, *arguments: str, password: str = "") -> str:
    """`home` must be a private folder that is removed afterwards: Helm writes passwords there."""
    if (program := shutil.which("helm")) is None:
        raise WrongStateError(
            "spec.deploySpec.helm: the optimizer's image has no helm; add it to the image, or "
            "install the chart yourself"
        )
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_INHERITED) or name.upper().endswith("_PROXY")
    }
    environment |= {f"HELM_{use}_HOME": f"{home}/{use}" for use in ("CACHE", "CONFIG", "DATA")}
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        program, *arguments, stdin=pipe, stdout=pipe, stderr=pipe, cwd=home, env=environment
    )
    try:
        async with asyncio.timeout(_SECONDS):
            output, complaints = await process.communicate(password.encode())
    except TimeoutError:
        raise WrongStateError(f"helm {arguments[0]} took over {_SECONDS} seconds") from None
    finally:
        # On SIGTERM it marks its release as failed. One left pending would block every later try.
        with suppress(ProcessLookupError):
            process.terminate()
    if process.returncode:
        said = complaints.decode(errors="replace")
        said = said.replace(password, "(hidden)") if password else said
        raise WrongStateError(f"helm {arguments[0]} failed: {' '.join(said.split())[-600:]}")
    return output.decode(errors="replace")
