"""`meshplan solve` on the IOPDDL contest's instances, each in a fresh process, beside the published records.

python -m benchmarks.iopddl DIR [--instances B V] [--seconds 15 half] [--first-run]

DIR holds NAME.json.gz for each instance, and records.csv with the columns instance, contest_seconds, contest_best,
best_known and lower_bound.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter


def run(path, seconds, cache):
    """The answer, the wall and CPU seconds, and the peak memory in MiB."""
    command = [sys.executable, "-m", "planner", "solve", str(path), f"--seconds={seconds}", "--json"]
    started = perf_counter()
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | {"NUMBA_CACHE_DIR": cache}
        ) as process,
    ):
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    return json.loads(output), perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def table(folder, records, allowed, cache):
    """Without a `cache`, each run compiles anew."""
    print(
        "\n| instance | allowed s | wall s | CPU s | MiB | cost | ÷ contest's best | ÷ best known | gap to our bound |"
    )
    print("| --- " * 9 + "|")
    ratios = []
    for record in records:
        seconds = int(record["contest_seconds"]) / 2 if allowed == "half" else float(allowed)
        with tempfile.TemporaryDirectory() as empty:
            answer, wall, cpu, memory = run(folder / f"{record['instance']}.json.gz", seconds, cache or empty)
        cost = answer["cost"]
        ratios.append(cost / int(record["contest_best"]))
        print(
            f"| {record['instance']} | {seconds:g} | {wall:.1f} | {cpu:.1f} | {memory:.0f} | {cost:,} "
            f"| {ratios[-1]:.6f} | {cost / int(record['best_known']):.6f} | {1 - answer['lower_bound'] / cost:.2%} |",
            flush=True,
        )
        if cost < int(record["lower_bound"]) or answer["lower_bound"] > int(record["best_known"]):
            print(f"{record['instance']} contradicts the published records: our bound is {answer['lower_bound']:,}.")
    print(f"\nOver the contest's best: geometric mean {geometric_mean(ratios):.4f}, worst {max(ratios):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--instances", nargs="+", metavar="NAME", help="default: all in records.csv")
    parser.add_argument("--seconds", nargs="+", default=["15"], help="a table for each: N, or half the contest's time")
    parser.add_argument("--first-run", action="store_true", help="start each run with nothing compiled")
    arguments = parser.parse_args()
    with (arguments.folder / "records.csv").open(encoding="utf-8-sig") as file:
        known = {record["instance"]: record for record in csv.DictReader(file)}
    if unknown := set(arguments.instances or ()) - set(known):
        parser.error(f"records.csv has no {', '.join(sorted(unknown))}")
    records = [known[name] for name in arguments.instances or known]
    with tempfile.TemporaryDirectory() as cache:
        if not arguments.first_run:
            run(arguments.folder / f"{records[0]['instance']}.json.gz", 0.1, cache)
        for allowed in arguments.seconds:
            table(arguments.folder, records, allowed, None if arguments.first_run else cache)


if __name__ == "__main__":
    main()
