"""Runs every case that a folder holds."""

import argparse
import importlib
import pkgutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import conformance


def check_kind(folder: Path, kind: str) -> Counter[str]:
    outcomes = Counter[str]()
    for case in importlib.import_module(f"conformance.{kind}").cases(folder):
        try:
            case.check()
        except Exception as error:
            outcomes["failed"] += 1
            print(f"FAILED {kind}: {case.name}: {error!r}", flush=True)
        else:
            outcomes["passed"] += 1
            print(f"ok     {kind}: {case.name}", flush=True)
    return outcomes


def main() -> None:
    kinds = [m.name for m in pkgutil.iter_modules(conformance.__path__) if m.name[0] != "_"]
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kind", action="append", choices=kinds, help="check only these")
    options = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        checked = pool.map(partial(check_kind, options.folder), options.kind or kinds)
        outcomes = sum(checked, Counter[str]())
    if not outcomes:
        parser.error(f"{options.folder} holds no cases; give their folder as CASES=DIR")
    print(f"{outcomes['passed']} passed, {outcomes['failed']} failed")
    sys.exit(1 if outcomes["failed"] else 0)


if __name__ == "__main__":
    main()
