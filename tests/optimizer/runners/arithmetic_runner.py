"""optimizer-service with a runner of its own, which computes a metric and starts nothing."""

from pydantic import Field

from trimtab_optimizer.__main__ import main
from trimtab_optimizer.engine.runner import Usage
from trimtab_optimizer.runners.backend import Backend
from trimtab_optimizer.runners.registry import BACKENDS
from trimtab_optimizer.settings import OptimizerSettings


class ArithmeticRunner:
    def __init__(self, factor):
        self._factor = factor

    def check(self, workload):
        pass

    async def run(self, workload, observer):
        observer.placed()
        await observer.running()
        x = int(workload.main.containers[0].command[-1])
        observer.output("", b"y=%d\n" % (self._factor * x), from_main=True)
        return Usage()

    async def release(self, experiment_uid, trial):
        pass

    async def keep_only(self, experiment_uid, trials, epoch):
        return {}

    async def forget(self, experiment_uid):
        pass


class ArithmeticSettings(OptimizerSettings):
    factor: int = Field(1, description="What a trial's last word is multiplied by.")


class ArithmeticBackend(Backend[ArithmeticSettings]):
    settings_type = ArithmeticSettings

    def runner(self):
        return ArithmeticRunner(self.settings.factor)


if __name__ == "__main__":
    BACKENDS["arithmetic"] = ArithmeticBackend
    main()
