"""optimizer-service with a tuner whose "nodes" are the folder that NODES names."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from trimtab_optimizer.__main__ import main
from trimtab_optimizer.engine.runner import TrialFailedError
from trimtab_optimizer.runners.local.backend import LocalBackend
from trimtab_optimizer.runners.registry import BACKENDS


class FileTuner:
    def check(self, profile):
        pass

    @asynccontextmanager
    async def applied(self, profile):
        if profile.name == "missing":
            raise TrialFailedError("ProfileNotApplied", "no node took the profile")
        file = Path(os.environ["NODES"], "profile")
        file.write_text(profile.tuned["spec"]["profile"][0]["data"] if profile.tuned else "a=1\n")
        try:
            yield
        finally:
            file.unlink()


class TunedBackend(LocalBackend):
    def __init__(self, service):
        super().__init__(service)
        self.node_tuner = FileTuner()


if __name__ == "__main__":
    BACKENDS["local"] = TunedBackend
    main()
