"""What the tests of the package share."""

import json
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import deeponet_attention as da
from deeponet_support import problems, training_range
from test_deeponet_attention import TINY, WAVES, random_params, rng

ROOT = Path(__file__).parents[1]
SQUARE = np.array([[0.0, 0.0], [1.0, 1.0]])
METHOD = da.support.method
QUICK = dict(variant=1, width=8, layers=2, functions=4, points=8, steps=4, optimizer="adam")
QUICK |= dict(learning_rate=0.02)


def untrained(problem=None, **settings):
    config = da.configure(**TINY | settings)
    config = replace(config, pde="own-test") if problem else config
    problem = problem or problems.of_pde(da.pde_for(config))
    channels = problem.input_channels, problem.output_channels
    params = random_params(config, problems.as_pde(METHOD, problem), *channels)
    same = problems.Scale((0.0,), (1.0,))
    scales = same, problems.unit_box(problem.box), same
    return da.Model(params, config, problem, *scales, da.one_head, training_range.unknown(problem))


def rewritten(path, folder, change):
    """A copy of a checkpoint, after `change(meta, arrays)`."""
    arrays = dict(np.load(path))
    meta = json.loads(arrays.pop("meta").item())
    arrays = change(meta, arrays) or arrays
    np.savez(folder / "changed.npz", meta=json.dumps(meta), **arrays)
    return folder / "changed.npz"


def decay(time=1.0, size=1.0, offset=0.0, **changes):
    """u' = -u and v' = u, from u = a and v = 0; in any units, and v in others than u."""
    scale = size * np.array([1, 1e3])

    def residual(field, a, point):
        u, (slope,), _ = da.derivatives(field, point)
        return [slope[0] + (u[0] - offset) / time, slope[1] - 1e3 * (u[0] - offset) / time]

    def start(u, a, point):
        return u(0 * point) - jnp.array([a[0, 0], offset])

    t, a = da.unit_grid(9), rng().normal(size=(40, 1, 1))
    values = offset + scale * a * np.hstack([np.exp(-t), 1 - np.exp(-t)])
    facts = dict(residual=residual, conditions={"start": start}, output_channels=2)
    facts |= dict(output_scale=scale, output_offset=offset) | changes
    problem = da.Problem([0], [[0], [time]], WAVES, WAVES, **facts)
    a = offset + size * a
    return da.Task(problem, *(da.Data(a[i], time * t, values[i]) for i in np.s_[:30, 30:]))


def quick(**settings):
    return da.configure(**QUICK | settings)
