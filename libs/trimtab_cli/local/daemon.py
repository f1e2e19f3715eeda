"""The detached supervisor. It says on standard output how its start went, and then closes it."""

import json
import logging
import os
import sys

from trimtab_cli.local.ports import PortChoice
from trimtab_cli.local.supervisor import Supervisor
from trimtab_core.errors import AlreadyExistsError, TrimtabError
from trimtab_core.home import Home


def main() -> None:
    # Forking leaves the starter's process tree, which `trimtab run` is about to measure.
    if os.fork():
        return
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        Supervisor(Home.find()).run(PortChoice(sys.argv[1]), lambda: _report(None))
    except AlreadyExistsError:
        _report(None)
    except (TrimtabError, OSError) as error:
        _report(str(error))


def _report(error: str | None) -> None:
    try:
        os.write(1, json.dumps({"error": error}).encode())
    except BrokenPipeError:
        pass  # The starter was interrupted, and the services carry on without it.
    finally:
        os.dup2(2, 1)


if __name__ == "__main__":
    main()
