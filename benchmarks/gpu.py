"""Runs every GPU test and benchmark, and ends with a short table.

python -m benchmarks.gpu [--logs DIR] [--seconds N] [part ...]

Each part runs in a process of its own under a time limit, so one that fails or hangs costs the others nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

from benchmarks.timing import Row, copy_bandwidth, device_name, print_table
from cuda_kernels import cuda_device_count

ROOT = Path(__file__).parent.parent
BENCHMARKS = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if "\ndef measure()" in path.read_text("utf-8"))


def command_of(part, folder):
    if part != "tests":
        return [sys.executable, "-m", "benchmarks.gpu", "--measure", part, "--logs", str(folder)]
    workers = ["-n", str(min(12, os.cpu_count() or 1))] if find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu", *workers]


def run(part, folder, seconds):
    """Whether it passed, and its last line."""
    log = folder / f"{part}.log"
    environment = os.environ | {"MESHPLAN_REQUIRE_GPU": "1", "PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1"}
    with log.open("w") as output:
        try:
            streams = {"stdout": output, "stderr": subprocess.STDOUT}
            status = subprocess.run(
                command_of(part, folder), cwd=ROOT, env=environment, timeout=seconds, check=False, **streams
            )
        except subprocess.TimeoutExpired:
            return False, f"stopped after {seconds:g} s"
    return status.returncode == 0, "".join(log.read_text("utf-8").strip().splitlines()[-1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", *BENCHMARKS], help=f"tests, {', '.join(BENCHMARKS)}")
    parser.add_argument("--logs", type=Path, help="the folder for each part's output (default: a temporary one)")
    parser.add_argument("--seconds", type=float, default=300, help="the limit on each part")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not cuda_device_count():
        sys.exit("CuPy finds no CUDA device. Install meshplan[cuda12] or meshplan[cuda13] on a machine with one.")
    folder = arguments.logs or Path(tempfile.mkdtemp(prefix="meshplan-gpu-"))
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.measure:
        rows = import_module(f"benchmarks.{arguments.measure}").measure()
        (folder / f"{arguments.measure}.json").write_text(json.dumps([asdict(row) for row in rows]), "utf-8")
        return

    rows, failed = [], False
    print(f"{device_name()}, copy bandwidth {copy_bandwidth() / 1e9:,.0f} GB/s; logs in {folder}", flush=True)
    for part in arguments.parts:
        started = perf_counter()
        passed, last_line = run(part, folder, arguments.seconds)
        detail = last_line if part == "tests" or not passed else ""
        print(f"{part:20} {'ok' if passed else 'FAILED':6} {perf_counter() - started:4.0f} s  {detail}", flush=True)
        failed |= not passed
        if passed and part != "tests":
            rows += [Row(**row) for row in json.loads((folder / f"{part}.json").read_text("utf-8"))]
    print_table(rows)
    sys.exit(failed)


if __name__ == "__main__":
    main()
