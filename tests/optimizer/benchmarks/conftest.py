import os
import signal
import sys
from unittest.mock import patch

import pytest

from trimtab_cli.__main__ import main


@pytest.fixture
def cli(stack, capsys):
    """Runs a `trimtab` command against the stack in this process, which saves Python's start."""

    def run(*arguments, status=0):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with (
                patch.dict(os.environ, stack.environment, clear=True),
                patch.object(sys, "argv", ["trimtab", *map(str, arguments)]),
                pytest.raises(SystemExit) as ended,
            ):
                main()
        finally:
            signal.signal(signal.SIGTERM, handler)
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed
        return printed

    return run
