"""Fine-tunes a pretrained language model on a text file, on this machine's GPUs or else its CPU.

torchrun --standalone --nproc-per-node 2 examples/finetune_torchrun.py --text README.md --out tuned
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import planner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--seq", type=int, default=64)
args = parser.parse_args()
report = print if os.environ.get("RANK", "0") == "0" else lambda *_: None

ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8-sig"), verbose=False).input_ids
rows = torch.tensor(ids).unfold(0, args.seq, args.seq)
batches = [{"input_ids": part, "labels": part} for part in rows.split(args.batch)]

# On the meta device the model takes no memory. Each rank then reads only its own shards of the weights.
with torch.device("meta"):
    module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
on_gpus = torch.cuda.is_available()
graph = planner.trace(module, dtype="bfloat16" if on_gpus else "float32", **batches[0])
plan = planner.plan(graph, "local" if on_gpus else f"{os.environ.get('WORLD_SIZE', '1')}xcpu")
report(plan)

model = planner.parallelize(module, plan, weights=args.model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
before = model.evaluate(**batches[0]).loss
for step in range(args.steps):
    loss = model.forward_backward(**batches[step % len(batches)])
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    report(f"step {step + 1}: loss {loss:.3f}")
report(f"Loss on the first batch: {before:.3f} before, {model.evaluate(**batches[0]).loss:.3f} after")
model.save_pretrained(args.out)
