"""Learning-rate schedules: functions of the number of steps already made."""

from dataclasses import dataclass
from math import cos, pi

from mesh.checks import real_number, whole_number
from mesh.errors import InputError

LARGEST = 1e30  # of a hyperparameter, which kernels take in float32


def checked_lr(lr: float) -> float:
    return real_number(lr, "The learning rate", 0, LARGEST)


@dataclass(frozen=True)
class WarmupCosine:
    """Rises in a line to `lr` over `warmup_steps`, then falls on a cosine, to `min_lr` once `decay_steps` are made.

    Both count from the start of training, and 0 leaves that part out.
    """

    lr: float
    warmup_steps: int = 0
    decay_steps: int = 0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        lr = checked_lr(self.lr)
        least = real_number(self.min_lr, "The least learning rate", 0, lr)
        warmup = whole_number(self.warmup_steps, "The number of warm-up steps", 0)
        decay = whole_number(self.decay_steps, "The step at which the decay ends", 0)
        if 0 < decay <= warmup:
            raise InputError(f"The decay ends at step {decay}, but must end after the warm-up's {warmup} steps.")
        vars(self).update(lr=lr, min_lr=least, warmup_steps=warmup, decay_steps=decay)  # as JSON can hold them

    def __call__(self, steps: int) -> float:
        if steps < self.warmup_steps:
            return self.lr * (steps + 1) / self.warmup_steps
        if not self.decay_steps:
            return self.lr
        progress = min(1, (steps - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
        return self.min_lr + (self.lr - self.min_lr) * (1 + cos(pi * progress)) / 2
