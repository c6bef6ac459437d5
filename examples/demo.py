"""Plans Llama-3-8B for eight H100s, then trains a small decoder on four ranks and compares it with one rank."""

import pydoc_data.topics
import sys

import planner
from planner.runtime.check import compare, record, reference_plan

STEPS = 30
TEXT = pydoc_data.topics.__file__  # Python's language reference, as `help()` shows it

print("1. A plan for Llama-3-8B. It takes no GPU and no download.\n")
print(planner.plan(planner.load("llama-3-8b", batch=64, seq=8192), "8xh100"))

print(
    "\n2. A small decoder learns the bytes of Python's manual, split two ways by batch and two by weights.\n",
    flush=True,
)
model = planner.open_model("tiny")
graph = model.graph(batch=8, seq=64, dtype="float32")
plan = planner.plan(graph, "4xh100", dp=2, tp=2)
params, batches = model.weights(graph), model.batches(graph, text=TEXT)
split, whole = (planner.Trainer(one, params, lr=3e-3) for one in (plan, reference_plan(plan)))
label = f"{plan.devices.device_count} ranks"
found = record(split, batches, STEPS, progress=f"{label} on {split.backend}")
expected = record(whole, batches, STEPS, progress=f"1 rank on {whole.backend}")

print(f"\nstep  {label:>9}  {'1 rank':>9}")
for step in (1, *range(5, STEPS + 1, 5)):
    print(f"{step:4}  {found.losses[step - 1]:9.6f}  {expected.losses[step - 1]:9.6f}")
verdict = compare(graph, found, expected)
print(f"\nThe loss went from {found.losses[0]:.2f} to {found.losses[-1]:.2f}.\n{verdict}")
sys.exit(not (verdict.passed and found.losses[-1] < found.losses[0]))
