"""Runs `trimtab` commands with little memory, each in a fork, so that they share one start-up.

A line of input has a command's arguments as JSON. The answer has its status and standard error.
"""

import json
import os
import resource
import sys
import tempfile

from trimtab_cli.__main__ import main, make_app

MEMORY_CAP = 400 * 2**20


def run(arguments):
    with tempfile.TemporaryFile("w+") as errors:
        if (child := os.fork()) == 0:
            os.dup2(errors.fileno(), 1)
            os.dup2(errors.fileno(), 2)
            sys.argv[1:] = arguments
            main()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        return status, errors.read()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    make_app()
    import trimtab_manifests.bundle  # noqa: F401

    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
