"""Runs `trimtab` commands inside the test's process, which is many times cheaper than a new one."""

import io
import signal
import subprocess
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from tests.support.stack import Shell
from trimtab_cli.__main__ import main


class InlineShell(Shell):
    """A shell with the variables of another. It suits the commands that start no program."""

    def __init__(self, shell):
        self.environment = shell.environment

    def cli(self, *arguments, status=0, env=None, cwd="."):
        words = ["trimtab", *map(str, arguments)]
        streams = [
            io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True)
            for _ in range(2)
        ]
        with (
            patch("sys.argv", words),
            patch("os.environ", {**self.environment, **(env or {})}),
            chdir(cwd),
            redirect_stdout(streams[0]),
            redirect_stderr(streams[1]),
            _keeping_the_handler_of(signal.SIGTERM),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        printed = (stream.buffer.getvalue().decode() for stream in streams)
        done = subprocess.CompletedProcess(words, ended.value.code or 0, *printed)
        assert status in (None, done.returncode), done
        return done


@contextmanager
def _keeping_the_handler_of(number):
    """A command that follows an experiment sets a handler of its own."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        signal.signal(number, handler)
