"""`trimtab diagnose --file` beside HolisticTraceAnalysis (HTA), and its memory on a 2 GB trace.

Whole processes are timed, imports included, in pairs whose order alternates. HTA does the least
that gives a split: it loads the trace and calls `get_temporal_breakdown`. It has an environment of
its own, which is made on first use.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tests.analysis.kineto import Rank
from tests.support import ROOT
from tests.support.stack import TRIMTAB

_HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
"""
# HTA also requires JupyterLab and pytest, which it does not import.
_HTA_NEEDS = ("pandas", "plotly", "networkx", "pydot", "psutil", "pyyaml")
_KERNELS_IN_A_STEP = 5000
_GAP_MS, _KERNEL_MS = 0.03, 0.01


def run(command: Sequence[object]) -> tuple[float, int, str | None]:
    """The command's seconds, its peak memory in bytes, and its output unless it failed."""
    began = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - began, usage.ru_maxrss * 1024, None if status else output


def hta_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ("--no-deps", "HolisticTraceAnalysis==0.5.0"), _HTA_NEEDS:
            install = ("-m", "pip", "install", "--quiet", "--no-warn-conflicts", *packages)
            subprocess.run([python, *install], check=True)
        (folder / ".installed").touch()
    return python


def compare(traces: Path, python: Path, pairs: int) -> None:
    print(f"{'trace':<22}{'Trimtab':>9}{'HTA':>9}{'ratio':>7}")
    totals = [0.0, 0.0]
    for folder in sorted(filter(Path.is_dir, traces.iterdir())):
        commands = [TRIMTAB, "diagnose", "--json", "--file", folder], [python, "-c", _HTA, folder]
        # The first run of each compiles what it imports, and is not timed.
        if run(commands[0])[2] is None:
            sys.exit(f"Trimtab cannot read {folder}")
        if run(commands[1])[2] is None:
            print(f"{folder.name:<22}HTA gives no split, so this one is left out")
            continue
        seconds: tuple[list[float], list[float]] = [], []
        for pair in range(pairs):
            for side in (1, 0) if pair % 2 else (0, 1):
                seconds[side].append(run(commands[side])[0])
        ours, theirs = map(statistics.median, seconds)
        totals = [totals[0] + ours, totals[1] + theirs]
        print(f"{folder.name:<22}{ours:>8.2f}s{theirs:>8.2f}s{ours / theirs:>7.2f}", flush=True)
    print(f"{'all':<22}{totals[0]:>8.2f}s{totals[1]:>8.2f}s{totals[0] / totals[1]:>7.2f}")


def write_large(file: Path, size: float) -> int:
    """Writes operators, launches and kernels with hardly any arguments, which is the most events
    that a trace of this size holds. Returns how many there are.
    """
    rank, count = Rank(0, 1), 0
    with file.open("w") as output:
        output.write(json.dumps(rank.about).removesuffix("}") + ', "traceEvents": [{}')
        for number in range(sys.maxsize):
            with rank.step(number):
                for _ in range(_KERNELS_IN_A_STEP):
                    rank.now += _GAP_MS
                    rank.kernel(_KERNEL_MS)
            output.write(",\n" + json.dumps(rank.events)[1:-1])
            count += len(rank.events)
            rank.events.clear()
            if output.tell() >= size:
                break
        output.write("]}")
    return count


def measure_memory(size: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = Path(folder, "trace.json"), Path(folder, "trace.json.gz")
        count = write_large(plain, size)
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as output:
            shutil.copyfileobj(source, output)
        print(f"A trace of {plain.stat().st_size / 1e9:.2f} GB, with {count:,} events:")
        for file in plain, packed:
            seconds, peak, output_text = run([TRIMTAB, "diagnose", "--json", "--file", file])
            if output_text is None:
                sys.exit(f"Trimtab cannot read {file.name}")
            compute = json.loads(output_text)["gpu_time"][0]["compute"] * 1000
            print(
                f"{file.name:<22}{seconds:>8.1f}s, at most {peak / 1e6:.0f} MB; {compute:.1f} ms "
                f"of compute a step, of a true {_KERNELS_IN_A_STEP * _KERNEL_MS:.1f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder with a folder for each trace")
    parser.add_argument("--pairs", type=int, default=3, help="0 leaves the comparison out")
    parser.add_argument("--gigabytes", type=float, default=2.15, help="0 leaves the large one out")
    parser.add_argument("--hta", type=Path, default=ROOT / ".venv-hta", help="HTA's environment")
    options = parser.parse_args()
    if options.pairs:
        compare(options.traces, hta_python(options.hta), options.pairs)
    if options.gigabytes:
        measure_memory(options.gigabytes * 1e9)


if __name__ == "__main__":
    main()
