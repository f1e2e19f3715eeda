"""What a run runs with: its Python, packages and machine, as names and values.

Launchers and uplinks read these once, outside the job's own threads.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import Masker, secrets_in
from trimtab_core.states import Fact

MAX_FACTS = 3000
MAX_NAME = 200
MAX_VALUE = 8000
_MAX_CHARACTERS = 2**18
# These change how fast the frameworks and their libraries run.
_VARIABLES = re.compile(
    r"(OMP|MKL|OPENBLAS|KMP|NCCL|GLOO|CUDA|CUBLAS|CUDNN|NVIDIA_TF32|TORCH|TORCHDYNAMO|TORCHINDUCTOR"
    r"|PYTORCH|XLA|JAX|MALLOC|TOKENIZERS)_\w+|LD_PRELOAD|PYTHON(MALLOC|OPTIMIZE|DEVMODE|TRACEMALLOC)",
    re.ASCII,
)
_INSTALLED = re.compile(r"([\w.]+)-([^-]+).*\.(?:dist|egg)-info")


def of_launcher(commit: str, settings: Mapping[str, str]) -> dict[str, str]:
    tuned = " ".join(f"{name}={value}" for name, value in sorted(settings.items()))
    given = {f"{Fact.COMMIT}": commit, f"{Fact.TUNED}": tuned}
    return recordable({name: value for name, value in given.items() if value} | _of_machine())


def of_rank(rank: int, version: str, path: Iterable[str], *, has_launcher: bool) -> dict[str, str]:
    """`version` and `path` are of the rank's Python, for which the first rank speaks."""
    machine = {} if has_launcher else _of_machine()
    return recordable(machine | ({} if rank else _of_python(version, path)))


def recordable(facts: Mapping[str, str]) -> dict[str, str]:
    """As many of the facts as `check_setup` allows, as valid text."""
    kept, room = dict[str, str](), _MAX_CHARACTERS
    for pair in list(facts.items())[:MAX_FACTS]:
        name, value = (text.encode(errors="backslashreplace").decode() for text in pair)
        name, value = name[:MAX_NAME], value[:MAX_VALUE]
        if (room := room - len(name) - len(value)) >= 0:
            kept[name] = value
    return kept


def check_setup(facts: Mapping[str, str], field: str) -> None:
    if recordable(facts) != facts:
        raise InvalidInputError(
            f"{field}: give at most {MAX_FACTS} names of {MAX_NAME} characters, values of "
            f"{MAX_VALUE}, and {_MAX_CHARACTERS} in all"
        )


def _of_machine() -> dict[str, str]:
    """This process's CPUs, GPUs and variables."""
    models = _found(r"^model name\s*: (.+)", "/proc/cpuinfo")
    facts = {f"{Fact.CPUS}": f"{len(os.sched_getaffinity(0))} x {''.join(models[:1]) or 'CPU'}"}
    files = Path("/proc/driver/nvidia/gpus").glob("*/information")
    if gpus := Counter(model for file in files for model in _found(r"^Model:\s+(.+)", file)):
        driver = _found(r"^NVRM version:.*?\s(\d+\.[\d.]+)\s", "/proc/driver/nvidia/version")
        counted = [f"{count} x {model}" for model, count in sorted(gpus.items())]
        facts[f"{Fact.GPUS}"] = ", ".join([*counted, *(f"driver {each}" for each in driver)])
    # The job's own thread may delete a variable meanwhile, which would break a plain copy.
    environment = {name: os.environ.get(name, "") for name in list(os.environ)}
    masker = Masker(secrets_in((), environment))
    for name in filter(_VARIABLES.fullmatch, environment):
        facts[f"{Fact.VARIABLE} {name}"] = masker.named(name, environment[name])
    return facts


def _of_python(version: str, path: Iterable[str]) -> dict[str, str]:
    """Goes by the names of the packages' records, which takes one listing of each folder."""
    facts = {f"{Fact.PYTHON}": version}
    for folder in path:
        with suppress(OSError, ValueError):
            for found in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder)))):  # noqa: PTH208
                name = re.sub(r"[_.]+", "-", found[1]).lower()
                facts.setdefault(f"{Fact.PACKAGE} {name}", found[2])
    return facts


def _found(pattern: str, file: str | Path) -> list[str]:
    """Reads only the start: the kernel takes long to describe every core of a large machine."""
    try:
        with Path(file).open(errors="replace") as stream:
            return re.findall(pattern, stream.read(1024), re.MULTILINE)
    except OSError:
        return []
