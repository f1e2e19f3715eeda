"""Gathers the files that an annotated pod is given: `in_pod`, a shell, and the launcher.

The launcher gets this Python, its libraries and the system's loader, so it runs in any Linux image.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from trimtab_core.errors import InvalidInputError

_OURS = ("trimtab", "trimtab_cli", "trimtab_core", "trimtab_present", "trimtab_protos")
_DEPENDENCIES = (
    *("betterproto2", "python-dateutil", "typing-extensions"),
    *("grpclib", "h2", "hpack", "hyperframe", "multidict", "nvidia-ml-py", "protobuf"),
)
_CACHES = shutil.ignore_patterns("__pycache__", "*.pyi")
_UNUSED = shutil.ignore_patterns(
    *("__pycache__", "*.pyi", "site-packages", "dist-packages", "config-*", "sitecustomize.py"),
    *("test", "_test*", "idlelib", "*tkinter*", "turtledemo", "ensurepip", "lib2to3", "distutils"),
    *("pydoc_data", "*sqlite3*", "*curses*", "readline.*", "*dbm*", "nis.*"),
)
# glibc or the GPU's driver loads these later, and the image's would not match our libc.
_LOADED_LATER = ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libgcc_s.so.1")
# This leaves the bytecode that a read-only volume could not take, and fails if a module is missing.
_REHEARSAL = "import runpy, trimtab_cli.launch.in_pod, trimtab_cli.launch.reporting, pynvml"


def gather(folder: Path, static_shell: Path) -> None:
    if not static_shell.is_file():
        raise InvalidInputError(f"shell: there is no {static_shell}; install busybox-static")
    shutil.copytree(Path(__file__).with_name("in_pod"), folder, ignore=_CACHES)
    (folder / "run").chmod(0o755)
    shutil.copy(static_shell, folder / "sh")
    launcher = folder / "launcher"
    _copy_python(launcher)
    _copy_packages(launcher / "packages")
    _copy_libraries(launcher)
    libraries = launcher / "lib"
    loader = [libraries / "ld.so", "--library-path", libraries]
    subprocess.run([*map(str, loader), launcher / "bin/python", "-I", "-c", _REHEARSAL], check=True)


def _copy_python(launcher: Path) -> None:
    shutil.copytree(sysconfig.get_path("stdlib"), launcher / "stdlib", ignore=_UNUSED)
    (launcher / "bin").mkdir()
    shutil.copy(sys.executable, launcher / "bin/python")
    shutil.copy(Path(sysconfig.get_path("scripts"), "py-spy"), launcher / "bin")
    # With this file beside it, Python looks in these folders and nowhere else.
    (launcher / "bin/python._pth").write_text("../stdlib\n../stdlib/lib-dynload\n../packages\n")


def _copy_packages(packages: Path) -> None:
    sources = set()
    for name in _OURS:
        spec = find_spec(name)
        assert spec is not None
        sources.add(Path(str(spec.origin)).parent)
    for installed in map(distribution, _DEPENDENCIES):
        tops = {file.parts[0] for file in installed.files or ()} - {"..", "__pycache__"}
        sources |= {Path(str(installed.locate_file(top))) for top in tops}
    packages.mkdir()
    for source in sources:
        if source.is_dir():
            shutil.copytree(source, packages / source.name, ignore=_CACHES)
        else:
            shutil.copy(source, packages)


def _copy_libraries(launcher: Path) -> None:
    programs = [Path(sys.executable).resolve(), *launcher.rglob("*.so")]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    needed = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    libc = next(path for path in needed if path.name.startswith("libc.so"))
    (launcher / "lib").mkdir()
    for path in needed | {libc.with_name(name) for name in _LOADED_LATER}:
        shutil.copy(
            path, launcher / "lib" / ("ld.so" if path.name.startswith("ld-") else path.name)
        )
