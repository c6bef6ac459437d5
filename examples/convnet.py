"""A convolutional network with batch norm learns the direction of noisy stripes, with its batch split four ways."""

import numpy as np

import planner
from planner import nn

CLASSES, SIDE, WIDTHS = 4, 12, (1, 8, 16)


def network(params, images, training):
    """The logits, and each new running statistic under the name that has the trainer store it."""
    x, updates = images, {}
    for index, layer in enumerate(params["layers"]):
        x = nn.conv(x, layer["filters"], padding=1)
        x, mean, var = nn.batch_norm(x, layer["gain"], layer["bias"], layer["mean"], layer["var"], training=training)
        updates |= {f"update:layers.{index}.mean": mean, f"update:layers.{index}.var": var}
        x = nn.max_pool(nn.relu(x), 2)
    return nn.linear(x.mean((2, 3)), params["head"]), updates


def loss_fn(params, batch):
    logits, updates = network(params, batch["images"], training=True)
    return {"loss": nn.cross_entropy(logits, batch["labels"]), **updates}


def new_layer(inputs, outputs):
    filters = rng.standard_normal((outputs, inputs, 3, 3), np.float32) / (9 * inputs) ** 0.5
    starts = {"gain": 1, "bias": 0, "mean": 0, "var": 1}
    return {"filters": filters} | {name: np.full(outputs, value, np.float32) for name, value in starts.items()}


def next_batch(rows=32):
    labels = rng.integers(CLASSES, size=rows)
    angles, (down, across) = labels.reshape(-1, 1, 1, 1) * np.pi / CLASSES, np.indices((SIDE, SIDE))
    stripes = np.sin(down * np.cos(angles) + across * np.sin(angles) + rng.uniform(0, 2 * np.pi, angles.shape))
    return {"images": rng.normal(stripes, 0.5).astype(np.float32), "labels": labels}


rng = np.random.default_rng(0)
params = {"layers": list(map(new_layer, WIDTHS, WIDTHS[1:])), "head": np.zeros((CLASSES, WIDTHS[-1]), np.float32)}

plan = planner.plan(planner.trace(loss_fn, params, next_batch()), "4xh100", dp=4)
print(plan, end="\n\n")

trainer = planner.Trainer(plan, params, lr=0.02)
for step in range(41):
    loss = trainer.step(next_batch())
    if step % 10 == 0:
        print(f"step {step:2}  loss {loss:.4f}")

# Evaluation uses the running statistics, which came back with the weights.
trained, test = trainer.parameters(), next_batch(256)
layers = [{name: trained[f"layers.{index}.{name}"] for name in layer} for index, layer in enumerate(params["layers"])]
logits, _ = network({"layers": layers, "head": trained["head"]}, test["images"], training=False)
accuracy = np.mean(logits.argmax(1) == test["labels"])
print(f"accuracy on new images, in NumPy: {accuracy:.1%}")
