"""brain-service."""

from trimtab._shared.discovery import BRAIN
from trimtab_brain.settings import BrainSettings
from trimtab_runtime.service import Service, run


def assemble(service: Service[BrainSettings]) -> None:
    pass


def main() -> None:
    run(BRAIN, BrainSettings, assemble)


if __name__ == "__main__":
    main()
