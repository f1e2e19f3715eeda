"""optimizer-service with a tuner whose "nodes" are the folder that NODES names."""

import os
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_optimizer.__main__ import assemble
from trimtab_optimizer.engine.runner import TrialFailedError
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_runtime.service import run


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


if __name__ == "__main__":
    run(OPTIMIZER, OptimizerSettings, partial(assemble, tuner=FileTuner()))
