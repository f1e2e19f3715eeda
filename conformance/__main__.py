"""Runs every case that a folder holds."""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path

import conformance


def main() -> None:
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    passed = failed = 0
    for module in pkgutil.iter_modules(conformance.__path__):
        if module.name.startswith("_"):
            continue
        for case in importlib.import_module(f"conformance.{module.name}").cases(folder):
            try:
                case.check()
            except Exception as error:
                failed += 1
                print(f"FAILED {module.name}: {case.name}: {error!r}", flush=True)
            else:
                passed += 1
                print(f"ok     {module.name}: {case.name}", flush=True)
    if not passed + failed:
        parser.error(f"{folder} holds no cases; give their folder as CASES=DIR")
    print(f"{passed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
