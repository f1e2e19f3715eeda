"""Generate `trimtab_protos` from `protos/`, or with --check prove that it is current."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "protos"
PACKAGE = ROOT / "libs" / "trimtab_protos"
OPTIONS = ("client_generation=async", "server_generation=async", "google_protobuf_descriptors")


def generate(folder: Path) -> None:
    # protoc finds the plugin, and the plugin finds ruff, on the PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [
            *(sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCES}"),
            f"--python_betterproto2_out={folder}",
            *(f"--python_betterproto2_opt={option}" for option in OPTIONS),
            *sorted(str(source) for source in SOURCES.rglob("*.proto")),
        ],
        cwd=folder,
        env={**os.environ, "PATH": path},
        check=True,
    )
    shutil.rmtree(folder / ".ruff_cache", ignore_errors=True)


def modules(folder: Path) -> dict[Path, bytes]:
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as temporary:
        fresh = Path(temporary, PACKAGE.name)
        fresh.mkdir()
        generate(fresh)
        if not check:
            shutil.rmtree(PACKAGE, ignore_errors=True)
            shutil.copytree(fresh, PACKAGE)
        elif modules(fresh) != modules(PACKAGE):
            sys.exit("libs/trimtab_protos is out of date; run `make protos`")


if __name__ == "__main__":
    main()
