"""A fourth problem, in one record: the heat equation, learned from the physics loss alone.

    u_t = 0.1 u_xx  for x in [0, 2] and t in [0, 0.5],   u = 0 at both ends,   u(x, 0) = a(x)

It trains twice: with the boundary condition as a penalty, then built into the output.
"""

import sys
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

SENSORS, BOX = 2 * da.unit_grid(33), np.array([[0, 0], [2, 0.5]])


def residual(field: da.Field, a: Array, point: Array) -> Array:
    _, (_, u_t), (u_xx, _) = da.derivatives(field, point)
    return u_t - 0.1 * u_xx


def initial(u: da.Field, a: Array, point: Array) -> Array:
    sensor = jnp.round(16 * point[0])  # a condition moves its random point to where it applies
    return u(jnp.array([sensor / 16, 0])) - a[sensor.astype(int)]


def boundary(u: da.Field, a: Array, point: Array) -> Array:
    return u(point.at[0].set(2 * jnp.round(point[0] / 2)))


def zero_at_the_ends(output: Array, a: Array, point: Array) -> Array:
    return point[0] * (2 - point[0]) * output


WAVES = (("waves", 2), ("waves", 1))  # up to 2 cycles along x, and 1 along t
CONDITIONS = {"initial": initial, "boundary": boundary}
PENALISED = da.Problem(SENSORS, BOX, WAVES, WAVES, residual=residual, conditions=CONDITIONS)
BUILT_IN = replace(PENALISED, conditions={"initial": initial}, constrain=zero_at_the_ends)


def make_task(problem: da.Problem) -> da.Task:
    """Inputs are sums of four sine waves. Each wave decays by itself, which gives the exact u."""
    k = np.pi / 2 * np.arange(1, 5)[:, None]
    weights = np.random.default_rng(0).normal(size=(1100, 4)) / np.arange(1, 5)
    inputs, points = weights @ np.sin(k * SENSORS.T), da.unit_grid(41, 21) * BOX[1]
    exact = weights[1000:] @ (np.sin(k * points[:, 0]) * np.exp(-0.1 * k**2 * points[:, 1]))
    return da.Task(problem, da.Data(inputs[:1000]), da.Data(inputs[1000:], points, exact))


def main() -> None:
    config = da.configure(loss="physics", steps=4000)
    for name, problem in ("penalised", PENALISED), ("built in", BUILT_IN):
        model, result = da.run(config, task=make_task(problem))
        print(f"boundary condition {name}: mean relative L2 error {result['error_mean']:.2e}")


if __name__ == "__main__":
    main()
