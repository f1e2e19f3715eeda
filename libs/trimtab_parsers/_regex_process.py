"""A program that prints what each group of a regular expression last matched.

Python's `re` can be neither interrupted nor bounded, so users' patterns run here, in a process
that can be killed. It imports nothing of Trimtab's, so that it starts at once.
"""

import json
import re
import resource
import signal
import sys

_MEMORY_BYTES = 4 * 2**30
_LONGEST_VALUE = 100


def main() -> None:
    # Ends this process even if its parent dies first.
    signal.alarm(int(sys.argv[1]))
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    pattern, text = json.load(sys.stdin)
    last = {}
    for match in re.finditer(pattern, text, re.MULTILINE):
        groups = match.groupdict() or {"value": match[1]}
        last.update({name: found for name, found in groups.items() if found})
    json.dump({name: _shortened(found.strip()) for name, found in last.items()}, sys.stdout)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


if __name__ == "__main__":
    main()
