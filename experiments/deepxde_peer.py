"""DeepXDE's DeepONet on the `dr` problem, for benchmark.py. It runs in an environment of its own.

The network is that of DeepXDE's diffusion-reaction examples. A run lasts a given time, and prints
its measurements as one line of JSON:  python deepxde_peer.py DATA.npz SETTINGS_AS_JSON
"""

import json
import os
import sys
import time
from importlib.metadata import version
from typing import Any

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
from scipy.interpolate import CubicSpline

FUNCTIONS, POINTS = 50, 256
COLLOCATION = 200, 40, 20  # inside, on the boundary and at t = 0


class CrossedTriples(dde.data.TripleCartesianProd):
    """DeepXDE's own sampler pairs the drawn functions and points, where it should cross them."""

    def train_next_batch(self, batch_size: object = None) -> Any:
        i, j = self.branch_sampler.get_next(FUNCTIONS), self.trunk_sampler.get_next(POINTS)
        return (self.train_x[0][i], self.train_x[1][j]), self.train_y[np.ix_(i, j)]


class GivenSources(dde.data.function_spaces.FunctionSpace):
    """Our training functions, with the spline between the sensors that the solver takes."""

    def __init__(self, inputs: np.ndarray) -> None:
        self.inputs = inputs

    def random(self, size: int) -> np.ndarray:
        return self.inputs[:size]

    def eval_one(self, feature: np.ndarray, x: float) -> float:
        return float(self.eval_batch(feature[None], np.array([[x]]))[0, 0])

    def eval_batch(self, features: np.ndarray, xs: np.ndarray) -> np.ndarray:
        spline = CubicSpline(np.linspace(0, 1, features.shape[1]), features, axis=1)
        return spline(xs[:, 0]).astype(np.float32)


def residual(shifts: Any, u: Any, f: Any) -> Any:
    """DeepXDE's example adds the reaction term here. The equation that it is scored on does not."""
    derivative = dde.zcs.LazyGrad(shifts, u).compute
    return derivative((0, 1)) - 0.01 * derivative((2, 0)) - 0.01 * u**2 - f


def make_model(loss: str, data: Any, activation: str) -> Any:
    inputs, layers = data["inputs"], [128, 128, 128]
    net = dde.nn.DeepONetCartesianProd([100, *layers], [2, *layers], activation, "Glorot normal")
    if loss == "data":
        arrays = (inputs, data["points"]), data["values"]
        return dde.Model(CrossedTriples(*arrays, *arrays), net)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(domain, lambda _: 0, lambda _, on_initial: on_initial),
    ]
    pde = dde.data.TimePDE(domain, residual, conditions, *COLLOCATION)
    sensors = np.linspace(0, 1, 100)[:, None]
    operator = dde.zcs.PDEOperatorCartesianProd(
        pde, GivenSources(inputs), sensors, len(inputs), [0], batch_size=FUNCTIONS
    )
    return dde.zcs.Model(operator, net)


def measure(data: Any, loss: str, activation: str, seconds: float, learning_rate: float) -> dict:
    dde.config.set_random_seed(0)
    model = make_model(loss, data, activation)
    model.compile("adam", lr=learning_rate, verbose=0)
    inputs, points, values = data["test_inputs"], data["points"], data["test_values"]

    # This is `Model.train` less its logging, with a cosine decay that follows the clock: the
    # schedule then ends exactly when the time does.
    clock, steps = time.perf_counter(), 0
    while (spent := time.perf_counter() - clock) < seconds:
        rate = learning_rate * np.cos(np.pi / 2 * spent / seconds) ** 2
        model.opt.param_groups[0]["lr"] = float(rate)
        batch = (*model.data.train_next_batch(), None)
        model.train_step(*batch[:3])  # inputs, targets, auxiliary values
        steps += 1
    distance = np.linalg.norm(model.predict((inputs, points)) - values, axis=1)
    return {
        "error_mean": float(np.mean(distance / np.linalg.norm(values, axis=1))),
        "steps": steps,
        "train_seconds": spent,
        "versions": {name: version(name) for name in ("deepxde", "torch", "numpy")},
    }


if __name__ == "__main__":
    print(json.dumps(measure(dict(np.load(sys.argv[1])), **json.loads(sys.argv[2]))))
