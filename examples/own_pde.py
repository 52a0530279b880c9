"""A fourth problem, in one record: a plucked string, learned from the physics loss alone.

    u_tt = c² u_xx,   u = 0 at both ends,   u(x, 0) = shape(x),   u_t(x, 0) = 0

The input has two channels: the shape, and the wave speed c, which every sensor repeats.
All is in metres and seconds. Training divides each term by its typical size, so units are free.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

LENGTH, DURATION, HEIGHT = 0.65, 2e-3, 1e-3
SPEEDS = 200, 300
SENSORS = LENGTH * da.unit_grid(33)


def residual(field: da.Field, a: Array, point: Array) -> Array:
    _, _, (u_xx, u_tt) = da.derivatives(field, point)
    c = a[0, 1]
    return u_tt - c**2 * u_xx


def shape(u: da.Field, a: Array, point: Array) -> Array:
    sensor = jnp.round(32 * point[0] / LENGTH)  # a condition moves its point to where it applies
    return u(jnp.array([sensor / 32 * LENGTH, 0])) - a[sensor.astype(int), 0]


def at_rest(field: da.Field, a: Array, point: Array) -> Array:
    _, (_, u_t), _ = da.derivatives(field, point.at[1].set(0))
    return u_t


def fixed_ends(output: Array, a: Array, point: Array) -> Array:
    return jnp.sin(jnp.pi * point[0] / LENGTH) * output  # built in, so it needs no condition


WAVES = (("waves", 2), ("waves", 1))  # up to 2 cycles along x, and 1 along t
STRING = da.Problem(
    sensors=SENSORS,
    box=np.array([[0, 0], [LENGTH, DURATION]]),
    token_encoding=WAVES,
    query_encoding=WAVES,
    input_channels=2,
    residual=residual,
    conditions={"shape": shape, "at_rest": at_rest},
    constrain=fixed_ends,
    output_scale=HEIGHT,
    coordinates=("x", "t"),
)


def make_task(problem: da.Problem = STRING) -> da.Task:
    """A shape is a sum of three sine waves. Each swings by itself, which gives the exact u."""
    draw = np.random.default_rng(0)
    k = np.pi / LENGTH * np.arange(1, 4)[:, None]
    heights = HEIGHT * draw.normal(size=(1100, 3, 1)) / np.arange(1, 4)[:, None]
    c = draw.uniform(*SPEEDS, size=(1100, 1))
    shapes = (heights * np.sin(k * SENSORS.T)).sum(axis=1)
    inputs = np.stack(np.broadcast_arrays(shapes, c), axis=-1)

    points = da.unit_grid(41, 21) * [LENGTH, DURATION]
    x, t = points.T
    exact = (heights[1000:] * np.sin(k * x) * np.cos(k * c[1000:, None] * t)).sum(axis=1)
    return da.Task(problem, da.Data(inputs[:1000]), da.Data(inputs[1000:], points, exact))


def main() -> None:
    config = da.configure(loss="physics", variant=1, steps=6000)
    _, result = da.run(config, task=make_task())
    print(f"mean relative L2 error {result['error_mean']:.2e}")


if __name__ == "__main__":
    main()
