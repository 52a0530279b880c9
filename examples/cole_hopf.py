"""Burgers' exact solution is one head of attention, with nothing to train.

The Cole–Hopf transform makes u(x, t) a weighted mean of the initial condition:

    u(x, t) = Σ_y softmax(-(x - y)² / 4νt - Φ(y) / 2ν) u₀(y),    with Φ(y) = ∫₀ʸ u₀

Expand the square and drop x², which the softmax ignores. What is left is a dot product of

    query = (x / 2νt, -1 / 4νt, 1)    and    key = (y, y², -Φ(y) / 2ν).

Φ sums many readings, so one sensor's token cannot know it. Variants 4 and 5 can.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import cumulative_simpson

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

NU = da.VISCOSITY


def by_attention(u0: np.ndarray, points: np.ndarray, integral: bool = True) -> np.ndarray:
    """One period's readings, both ends included, (m,); points with t > 0, (P, 2) -> (P,)."""
    values = np.tile(u0[:-1], 3)  # three periods, so that the ends have neighbours
    y = np.linspace(-1, 2, len(values), endpoint=False)
    phi = cumulative_simpson(values, x=y, initial=0) if integral else 0 * y
    x, t = points.T
    with jax.enable_x64(True):  # the scores are differences of large numbers
        queries = jnp.stack([x / (2 * NU * t), -1 / (4 * NU * t), np.ones_like(t)], axis=1)
        keys = jnp.stack([y, y**2, -phi / (2 * NU)], axis=1)
        u = da.attention(3**0.5 * queries, keys, jnp.array(values[:, None]), heads=1)  # undo √d_k
        return np.array(u[:, 0])


def errors(count: int = 10) -> list[float]:
    """The mean relative L2 distance from the solver for t >= 0.01: with Φ, and without it."""
    inputs, points, values = da.data_set("burgers", stream=1, count=count)
    later = points[:, 1] > 0
    found = []
    for integral in True, False:
        u = np.array([by_attention(u0, points[later], integral) for u0 in inputs[..., 0]])
        found.append(float(da.relative_errors(u[..., None], values[:, later]).mean()))
    return found


if __name__ == "__main__":
    print("error with the running integral: {:.1e}; without it: {:.2f}".format(*errors()))
