"""The table optimizers as their formulas, on a dense gradient. Each changes `rows` of its first three arrays."""

import numpy as np


def adam(w, m, v, gradient, rows, *, lr, step, beta1=0.9, beta2=0.999, eps=1e-8, nesterov=False):
    g = gradient[rows]
    m[rows] = beta1 * m[rows] + (1 - beta1) * g
    v[rows] = beta2 * v[rows] + (1 - beta2) * g**2
    numerator = beta1 * m[rows] + (1 - beta1) * g if nesterov else m[rows]
    w[rows] -= lr * np.sqrt(1 - beta2**step) / (1 - beta1**step) * numerator / (np.sqrt(v[rows]) + eps)


def ftrl(w, n, z, gradient, rows, *, lr, l1=0.0, l2=0.0, lr_power=-0.5):
    g, p = gradient[rows], -lr_power
    grown = n[rows] + g**2
    z[rows] += g - (grown**p - n[rows] ** p) / lr * w[rows]
    w[rows] = np.where(abs(z[rows]) > l1, (np.sign(z[rows]) * l1 - z[rows]) / (grown**p / lr + 2 * l2), 0)
    n[rows] = grown
