"""Wide & Deep on synthetic clicks. FTRL trains the wide table, lazy Adam the deep ones, and AdamW the rest."""

import numpy as np

import planner
from planner import nn

USERS, ITEMS, CROSSES, WIDTH, BATCH = 200_000, 50_000, 1_000_003, 8, 512


def loss_fn(params, batch):
    wide = params["wide"][batch["crosses"]].sum(axis=1)
    users, items = params["deep.users"][batch["user"]], params["deep.items"][batch["item"]]
    hidden = nn.relu(np.concatenate([users, items, batch["context"]], axis=1) @ params["w1"] + params["b1"])
    logits = wide + hidden @ params["w2"]
    return np.mean(np.maximum(logits, 0) - logits * batch["click"] + np.log1p(np.exp(-np.abs(logits))))


rng = np.random.default_rng(0)
params = {
    "wide": np.zeros(CROSSES, np.float32),
    "deep.users": rng.standard_normal((USERS, WIDTH), np.float32) / 10,
    "deep.items": rng.standard_normal((ITEMS, WIDTH), np.float32) / 10,
    "w1": rng.standard_normal((2 * WIDTH + 4, 32), np.float32) / 4,
    "b1": np.zeros(32, np.float32),
    "w2": rng.standard_normal(32, np.float32) / 6,
}
# Clicks follow hidden tastes, which the deep part can learn, and quirks of single crosses, which the wide part can.
taste, appeal, quirk = rng.standard_normal((USERS, 2)), rng.standard_normal((ITEMS, 2)), rng.standard_normal(CROSSES)


def next_batch(size=BATCH):
    user, item, hour = rng.zipf(1.3, size) % USERS, rng.zipf(1.3, size) % ITEMS, rng.integers(24, size=size)
    crosses = np.stack([user * ITEMS + item, item * 24 + hour + USERS * ITEMS], axis=1) % CROSSES
    context = rng.standard_normal((size, 4), np.float32)
    odds = (taste[user] * appeal[item]).sum(axis=1) + quirk[crosses].sum(axis=1) + context[:, 0]
    click = (rng.logistic(size=size) < odds).astype(np.float32)
    return {"user": user, "item": item, "crosses": crosses, "context": context, "click": click}


graph = planner.trace(loss_fn, params, next_batch())
# Devices this small cannot each hold the tables with their optimizer state, so the search splits them.
plan = planner.plan(graph, "4xh100", dp=4, memory="16MiB", table_optimizer={"wide": "ftrl", "deep.*": "lazy-adam"})
print(plan, end="\n\n")

settings = planner.TableSettings(adam_lr=0.03, ftrl_lr=0.3, l1=1e-3, initial_accumulator=1e-4)
trainer = planner.Trainer(plan, params, lr=0.01, table_settings=settings)
for step in range(101):
    loss = trainer.step(next_batch())
    if step % 20 == 0:
        print(f"step {step:3}  loss {loss:.4f}")

trained, held_out = trainer.parameters(), next_batch(8192)
before, after = loss_fn(params, held_out), loss_fn(trained, held_out)
print(f"On new data the loss went from {before:.4f} to {after:.4f}.")
print(f"{np.count_nonzero(trained['wide']):,} of the {CROSSES:,} wide weights are not zero.")
