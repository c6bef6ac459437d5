"""Plain NumPy model code: traced, planned for four devices, and trained under that plan."""

import numpy as np

import planner


def loss_fn(params, batch):
    hidden = np.tanh(batch["x"] @ params["w1"] + params["b1"])
    return np.mean((hidden @ params["w2"] - batch["y"]) ** 2)


rng = np.random.default_rng(0)
params = {
    "w1": rng.standard_normal((16, 128), np.float32) / 4,
    "b1": np.zeros(128, np.float32),
    "w2": rng.standard_normal((128, 4), np.float32) / 12,
}


def next_batch():
    x = rng.standard_normal((64, 16), np.float32)
    return {"x": x, "y": np.sin(x[:, :4])}


graph = planner.trace(loss_fn, params, next_batch())
plan = planner.plan(graph, "4xh100", dp=2, tp=2)  # Left to choose, the search gives so small a model one device.
print(plan, end="\n\n")

trainer = planner.Trainer(plan, params, lr=0.01)
for step in range(101):
    loss = trainer.step(next_batch())
    if step % 20 == 0:
        print(f"step {step:3}  loss {loss:.4f}")

# The trained weights are NumPy arrays, so the model's own code can use them.
print(f"on new data, in NumPy: {loss_fn(trainer.parameters(), next_batch()):.4f}")
