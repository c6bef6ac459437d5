"""Kills a run that saves at every step, at random moments, and looks at what is left.

    python -m benchmarks.kills [--kills 50] [--seed 0] [--folder DIR]

Each run resumes what the last one left, on a random number of ranks, in one process or under mpiexec. SIGKILL goes to
one rank, to the launcher or to all of them.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from threading import Timer

import numpy as np

import planner
from strategy.unsharded import unsharded_plan

BATCH, SEQ, LR = 6, 8, 1e-3
PATIENCE = 60  # seconds, after which a run counts as hung
FIRST_PERIOD = 0.1  # seconds, a guess at a step and its save until two steps have been timed


def kill_run(folder: Path, rng: random.Random, processes: int) -> tuple[str, str]:
    """Which process was killed, and the run's log."""
    ranks = processes if processes > 1 else rng.choice((1, 2, 3))
    command = (
        f"{sys.executable} -m planner run tiny --cluster {ranks}xcpu --dp {ranks} --zero {rng.randrange(4)}".split()
    )
    command += f"--batch {BATCH} --seq {SEQ} --lr {LR} --dtype float32 --device cpu --steps 1000000".split()
    command += ["--save-every", "1", "--keep", "1", "--checkpoint", str(folder)]
    if processes > 1:
        command = [shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec", "-n", str(ranks), *command]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, text=True, **options) as run:
        pids, log, hung, times, awaited = [run.pid], "", [], [], rng.randint(1, 4)

        def give_up() -> None:
            hung.append(True)
            kill(pids)

        timer = Timer(PATIENCE, give_up)
        timer.start()
        try:
            for line in run.stderr:
                log += line
                pids += map(int, re.findall(r"rank \d+ is (\d+)", line))
                times += [time.monotonic()] * line.startswith("step ")
                if len(times) == awaited:
                    break
            else:
                raise AssertionError(f"The run ended by itself:\n{log}")
            victims = {"a rank": [rng.choice(pids[1:] or pids)], "the launcher": pids[:1], "all ranks": pids[1:]}
            whom = rng.choice(list(victims)) if processes > 1 else "a lone process"
            time.sleep(rng.uniform(0, 2) * (times[-1] - times[-2] if awaited > 1 else FIRST_PERIOD))
            kill(victims.get(whom, pids))
            log += run.stderr.read()
            while not hung and any(map(is_running, pids)):
                time.sleep(0.01)
        finally:
            timer.cancel()
            kill(pids)
    assert not hung, f"The run hung after the kill of {whom}:\n{log}"
    return whom, log


def is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def kill(pids: list[int]) -> None:
    for pid in filter(is_running, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def survive(folder: Path, seed: int, process_counts: list[int]) -> Counter[str]:
    """One kill for each count. Fails unless every checkpoint left is that of a run that was never killed."""
    model, rng, counts = planner.open_model("tiny"), random.Random(seed), Counter[str]()
    graph = model.graph(batch=BATCH, seq=SEQ, dtype="float32")
    plan, batches = unsharded_plan(graph), model.batches(graph)
    reference = planner.Trainer(plan, model.weights(graph), lr=LR, device="cpu")
    losses: list[float] = []
    completed = 0
    for processes in process_counts:
        whom, log = kill_run(folder, rng, processes)
        counts.update([f"kills of {whom}", *["kills that left a draft"] * any(folder.glob("*.partial"))])
        completed = max([completed, *map(int, re.findall(r"Saved .*step-(\d+)", log))])
        left = [planner.Trainer.resume(one, plan, device="cpu") for one in sorted(folder.glob("step-*"))]
        newest = left[-1].steps if left else 0
        assert newest >= completed, f"Step {completed} was saved, but the newest checkpoint is {newest}:\n{log}"
        completed = counts["steps"] = newest
        while reference.steps < newest + 2:
            losses.append(reference.step(batches(reference.steps)))
        for trainer in left:  # the second loss depends on the moments
            steps = [trainer.steps, trainer.steps + 1]
            np.testing.assert_allclose([trainer.step(batches(k)) for k in steps], [losses[k] for k in steps], rtol=1e-4)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to make the temporary directory, to try another file system")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        counts = survive(Path(folder), arguments.seed, [(2, 1, 2, 3, 1)[kill % 5] for kill in range(arguments.kills)])
    print(f"Of {arguments.kills} kills, none hung and none lost a completed checkpoint.")
    for name, count in sorted(counts.items()):
        print(f"{count:5}  {name}")


if __name__ == "__main__":
    main()
