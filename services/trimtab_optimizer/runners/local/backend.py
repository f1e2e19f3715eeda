"""The local runner's settings, and how the service builds it."""

import re
import ssl
from pathlib import Path
from urllib.parse import unquote

from pydantic import Field

from trimtab_core import tls
from trimtab_core.access.roles import Role
from trimtab_core.home import Home
from trimtab_optimizer.runners.backend import Backend
from trimtab_optimizer.runners.local.runner import LocalRunner
from trimtab_optimizer.runners.machine.allocation import Capacity
from trimtab_optimizer.runners.machine.launches import Launcher
from trimtab_optimizer.settings import OptimizerSettings

_PASSWORD_IN_URL = re.compile("//[^:@]*:([^@/]+)@")


class LocalSettings(OptimizerSettings):
    images: dict[str, str] = Field(
        default_factory=dict, description="A local command for each image, as a JSON object."
    )
    trials_dir: Path = Field(
        default_factory=lambda: Home.find().root / "trials",
        description="Where local trials get their folders.",
    )
    orphan_seconds: float = Field(
        120,
        ge=0,
        allow_inf_nan=False,
        description="How long a local trial goes on after the service has gone, for the next to "
        "take it up.",
    )


class LocalBackend(Backend[LocalSettings]):
    settings_type = LocalSettings

    def runner(self) -> LocalRunner:
        settings = self.settings
        host = "127.0.0.1" if settings.listen_host in ("0.0.0.0", "::") else settings.listen_host
        results = f"{f'[{host}]' if ':' in host else host}:{settings.results_port}"
        return LocalRunner(
            Capacity.of_this_machine(settings.trial_gpus),
            self._launcher(),
            settings.trials_dir,
            {"TRIMTAB_RESULT_ADDR": results, **tls.as_variables(self._tls_for_trials())},
            settings.orphan_seconds,
        )

    def _launcher(self) -> Launcher:
        settings = self.settings
        urls = [settings.mongo_url.get_secret_value(), settings.nats_url.get_secret_value()]
        secrets = [
            *urls,
            *(self.service.tokens.of(role) for role in (Role.ADMIN, Role.TRAINER, Role.READER)),
            *(file.read_text().strip() for file in settings.secrets_dir.glob("*-password")),
            settings.s3_secret_access_key.get_secret_value(),
        ]
        passwords = [unquote(each) for url in urls for each in _PASSWORD_IN_URL.findall(url)]
        return Launcher(
            settings.images, [*filter(None, secrets)], passwords, self.service.tokens.for_trials
        )

    def _tls_for_trials(self) -> tls.Tls | None:
        """A trial is told where the service's key is only if it needs a client certificate."""
        if not self.settings.tls_cert_file:
            return None
        if self.settings.tls_client_ca_file:
            return self.settings.tls
        return tls.Tls(self.settings.tls_ca_file or ssl.get_default_verify_paths().cafile)
