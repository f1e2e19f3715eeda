"""Saving the metrics as a trial's result, the way Morphling's stress clients do."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass

from trimtab_core.access.token_text import RESULT_TOKEN_VARIABLE
from trimtab_core.errors import TrimtabError, UnavailableError
from trimtab_core.rpc.discovery import OPTIMIZER, split_address

# Long enough for optimizer-service to restart, since the measurement is lost otherwise.
_PATIENCE_SECONDS = 30.0
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Trial:
    namespace: str
    name: str
    result_address: tuple[str, int]

    @classmethod
    def find(cls, environment: Mapping[str, str]) -> "Trial | None":
        """The trial that this process is the client of, if any."""
        if not (name := environment.get("TrialName")):
            return None
        if given := environment.get("TRIMTAB_RESULT_ADDR"):
            address = split_address(given, "TRIMTAB_RESULT_ADDR")
        else:
            namespace = environment.get("DBNamespace") or "morphling-system"
            port = environment.get("DBPort") or "6799"
            address = split_address(f"morphling-db-manager.{namespace}:{port}", "DBPort")
        return cls(environment.get("Namespace") or "default", name, address)

    async def save(self, metrics: Mapping[str, float], patience: float = _PATIENCE_SECONDS) -> None:
        from trimtab_core.rpc.link import Link
        from trimtab_protos.api.storage import DbStub, KeyValue, SaveResultRequest

        request = SaveResultRequest(
            namespace=self.namespace,
            trial_name=self.name,
            results=[KeyValue(key=name, value=str(value)) for name, value in metrics.items()],
        )
        link = Link(
            OPTIMIZER, lambda: os.environ.get(RESULT_TOKEN_VARIABLE), address=self.result_address
        )
        loop = asyncio.get_running_loop()
        give_up = loop.time() + patience
        while True:
            try:
                with link.call(DbStub, timeout=max(give_up - loop.time(), 1)) as results:
                    await results.save_result(request)
                return
            except TrimtabError as error:
                if not isinstance(error, UnavailableError) or loop.time() >= give_up:
                    raise TrimtabError(
                        f"the result of trial {self.namespace}/{self.name} was not saved: {error}"
                    ) from error
            finally:
                link.close()
            await asyncio.sleep(_RETRY_SECONDS)
