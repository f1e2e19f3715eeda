"""What a shim must keep as it is: its size, and what the shims of an earlier release rely on."""

import os
import subprocess
import sys

from trimtab_optimizer.runners.local.process import Launch, Recovery, started
from trimtab_optimizer.runners.local.recovery import RunFolders


def test_a_shim_imports_only_the_standard_library_and_itself():
    package = "trimtab_optimizer.runners.local.shim"
    program = f"import sys, {package}.__main__; print(*sys.modules)"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output([sys.executable, "-PSc", program], env=environment, text=True)
    others = {name for name in loaded.split() if name.split(".")[0] not in sys.stdlib_module_names}
    parents = {"trimtab_optimizer", "trimtab_optimizer.runners", "trimtab_optimizer.runners.local"}
    assert {name for name in others if not name.startswith(package)} == {"__main__", *parents}


async def test_a_run_that_the_first_release_left_is_found(tmp_path):
    (left := tmp_path / "uid.c14cddc033f64b9d.1").mkdir()
    (left / "run.json").write_text(
        '{"trial": "a/b", "number": 2, "port": 4000, "placement": {"cores": [[0]], "gpus": [[]], '
        '"reserved_cores": [], "memory_bytes": 0, "notes": []}}'
    )
    frames = b"S\0\0\0\x0577 0 O\0\0\0\x04y=1\nX\0\0\0\x0e0 1.5 0.5 9000"
    (left / "command-0-0.keeper").write_bytes(frames)
    runs = RunFolders(tmp_path)
    assert await runs.keep_only("uid", ["a/b"], 2) == {"a/b": 2}

    heard, path = [], runs.folder_of("uid", "a/b").socket_of("command-0-0")
    launch = Launch("it", ["false"], {}, "/", [0], recovery=Recovery(path, 0, bool, list))
    async with started(launch, heard.append) as process:
        await process.ended.wait()
    assert (process.failure(), process.usage.seconds, heard) == (None, 1.5, [b"y=1\n"])
