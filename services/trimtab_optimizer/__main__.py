"""optimizer-service."""

from trimtab._shared.discovery import OPTIMIZER
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_runtime.service import Service, run


def assemble(service: Service[OptimizerSettings]) -> None:
    pass


def main() -> None:
    run(OPTIMIZER, OptimizerSettings, assemble)


if __name__ == "__main__":
    main()
