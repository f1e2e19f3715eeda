"""switch-service."""

from trimtab._shared.discovery import SWITCH
from trimtab_runtime.service import Service, run
from trimtab_switch.settings import SwitchSettings


def assemble(service: Service[SwitchSettings]) -> None:
    pass


def main() -> None:
    run(SWITCH, SwitchSettings, assemble)


if __name__ == "__main__":
    main()
