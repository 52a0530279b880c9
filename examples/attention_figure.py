"""What does attention learn? Its weights, beside the model's and the solver's ∂u(x)/∂f.

    python examples/attention_figure.py runs/dr/seed0.npz attention.png

The solver's ∂u(x)/∂f is the Green's function. The model must be of `dr` or `poisson`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import look_inside

import deeponet_attention as da
import solvers
from deeponet_support.console import exit_status
from solvers import InputError

NODES = {"dr": [(10, 99), (45, 20), (75, 99)], "poisson": [(15, 16), (6, 24)]}  # of the output grid


def greens_function(pde: str, f: np.ndarray) -> np.ndarray:  # (m,) -> (points, m)
    """Nudge each sensor in turn, and see how the solver's u moves at the chosen nodes."""
    nudged = np.vstack([f, f + 1e-4 * np.eye(len(f))])
    if pde == "dr":  # one resolution for all, and enough for a spike at one sensor
        u = solvers.solve_diffusion_reaction(nudged, da.DIFFUSION, da.REACTION, resolution=240)
    else:
        u = solvers.solve_poisson(nudged.reshape(-1, 32, 32), da.CONDUCTIVITY)
    return np.array([(u[1:, i, j] - u[0, i, j]) / 1e-4 for i, j in NODES[pde]])


def draw(model: da.Model) -> Figure:
    """For the first test source, and the model's first cross-attention block."""
    pde, heads = model.config.pde, model.config.heads
    if pde not in NODES:
        raise InputError(f"the figure is for a model of dr or poisson, not of {pde}")
    a = da.data_set(pde, 1, 1, solved=False).inputs
    points = np.array(NODES[pde]) / (99 if pde == "dr" else 31)
    weights = look_inside.attention_weights(model, a, points)[0, :, 0]
    columns = {f"attention weight, head {h + 1}": weights[:, h] for h in range(heads)}
    columns["∂u/∂f, model"] = look_inside.sensitivity(model, a, points)[0, :, 0, :, 0]
    columns["∂u/∂f, solver"] = greens_function(pde, a[0, :, 0])

    if pde == "dr":
        figure = Figure(figsize=(2.6 * len(columns), 3), layout="constrained")
        panels = figure.subplots(1, len(columns))
        panels[-1].sharey(panels[-2])
        for axes, (title, rows) in zip(panels, columns.items(), strict=True):
            axes.set(title=title, xlabel="sensor position")
            for (x, t), row in zip(points, rows, strict=True):
                (line,) = axes.plot(model.problem.sensors, row, label=f"x = {x:.2f}, t = {t:.1f}")
                axes.axvline(x, color=line.get_color(), linestyle=":", linewidth=1)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return figure

    figure = Figure(figsize=(2.6 * len(columns), 5.6), layout="constrained")
    panels = figure.subplots(len(points), len(columns), sharex=True, sharey=True)
    side = np.linspace(0, 1, 32)
    for column, (title, rows) in zip(panels.T, columns.items(), strict=True):
        limit = (rows if "head" in title else columns["∂u/∂f, solver"]).max()
        colours = dict(vmin=0) if "head" in title else dict(vmin=-limit, cmap="RdBu_r")
        for axes, point, row in zip(column, points, rows, strict=True):
            image = axes.pcolormesh(side, side, row.reshape(32, 32).T, vmax=limit, **colours)
            axes.plot(*point, "wo", markeredgecolor="k", markersize=4)
            axes.set(aspect="equal", title=title, xlabel="sensor x", ylabel="sensor y")
            axes.label_outer()
        column[-1].set_title("")
        figure.colorbar(image, ax=column, location="bottom", pad=0.02).ax.locator_params(nbins=4)
    return figure


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Draw attention beside the Green's function.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args(argv)
    if flags.picture.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.exit(2, f"error: {flags.picture} must end in .png, .pdf or .svg\n")
    return exit_status(lambda: draw(da.load(flags.checkpoint)).savefig(flags.picture))


if __name__ == "__main__":
    sys.exit(main())
