"""The figure of a run."""

from typing import Any

import numpy as np

from .metrics import cell
from .problems import Model


def of_run(model: Model, result: dict[str, Any], predicted: np.ndarray) -> Any:
    """`predicted` is u for the result's example, (P,)."""
    from matplotlib.figure import Figure

    def panel(place: int, title: str, x: np.ndarray, values: np.ndarray, **colours: Any) -> None:
        d = min(x.shape[1], 3)
        sides = [np.unique(coordinate) for coordinate in x.T]
        order = np.lexsort(x.T)
        axes: Any = figure.add_subplot(2, 3, place, projection="3d" if d == 3 else None)
        names = ["sensor position"] if place == 1 and d == 1 else model.problem.coordinates[:d]
        axes.set(title=title, **dict(zip(("xlabel", "ylabel", "zlabel"), names, strict=False)))
        if d == 1:
            axes.plot(x[order], values[order])
        elif d == 2 and len(sides[0]) * len(sides[1]) == len(x):
            grid = values[order].reshape(len(sides[1]), -1)
            figure.colorbar(axes.pcolormesh(*sides, grid, **colours))
        else:
            figure.colorbar(axes.scatter(*x.T[:3], c=values, marker=".", **colours), pad=0.1)

    figure = Figure(figsize=(10, 5.8), layout="constrained")
    a, points, values = result["example"]
    reference = predicted if values is None else values[0, :, 0]
    panel(1, "input function", model.problem.sensors, a[0, :, 0])
    panel(3, "predicted u", points, predicted, vmin=reference.min(), vmax=reference.max())
    if values is not None:
        error = predicted - reference
        limit = np.abs(error).max()
        panel(2, "reference u", points, reference)
        panel(6, "predicted - reference", points, error, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes = figure.add_subplot(2, 3, (4, 5), title="training loss", xlabel="step", yscale="log")
    for name, losses in result["history"].items():
        bins = np.array_split(np.arange(len(losses)), min(len(losses), 200))
        axes.plot([i[-1] + 1 for i in bins], [losses[i].mean() for i in bins], label=name)
    axes.legend()
    figure.suptitle(f"{cell(model.config)}: mean {result['score']} {result['error_mean']:.2e}")
    return figure
