"""Draw docs/figures/variants.png from the main file's table of switches."""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.text import Text

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # to run in a clone, uninstalled

import deeponet_attention as da

PLAIN, ATTENTION = "#dde6f0", "#ffd9a0"


def draw() -> Figure:
    figure = Figure(figsize=(9.6, 5.4), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.75, 6.35), ylim=(5.75, 0.3))
    axes.set_axis_off()

    def box(x: float, y: float, text: str, colour: str = PLAIN) -> Text:
        style = dict(boxstyle="round,pad=0.35", facecolor=colour, edgecolor=colour)
        return axes.text(x, y, text, ha="center", va="center", bbox=style)

    def arrow(start: Text, end: Text) -> None:
        ends = [text.get_bbox_patch() for text in (start, end)]
        style = dict(arrowstyle="->", patchA=ends[0], patchB=ends[1])
        axes.annotate("", end.get_position(), start.get_position(), arrowprops=style)

    for y, parts in da.VARIANTS.items():
        axes.text(-0.75, y, f"Variant {y}", va="center", weight="bold")
        chain = [box(0.35, y, "readings\nof a", "white")]
        if parts.branch and parts.tokens:
            branch = box(1.1, y + 0.42, "branch MLP")
            arrow(chain[0], branch)
        chain.append(box(1.6, y, "m tokens + γ" if parts.tokens else "branch MLP"))
        if parts.branch and parts.tokens:
            arrow(branch, chain[1])
        if parts.self_attention:
            chain.append(box(2.65, y, "self-\nattention", ATTENTION))
        if parts.cross_attention:
            fusion = box(4.35, y, "cross-attention", ATTENTION)
            chain += [fusion, box(5.45, y, "read-out")]
        else:
            chain += [box(3.4, y, "mean")] if parts.tokens else []
            chain.append(fusion := box(4.35, y, "dot product"))
        chain.append(box(6.2, y, "u(x)", "white"))
        arrow(
            box(3.6, y + 0.42, "trunk τ(x) + γ" if parts.cross_attention else "trunk τ(x)"), fusion
        )
        for start, end in zip(chain, chain[1:], strict=False):
            arrow(start, end)
    for x, title in (1.9, "encode: once for each function"), (4.9, "decode: once for each point"):
        axes.text(x, 0.45, title, ha="center", style="italic")
    return figure


if __name__ == "__main__":
    draw().savefig(ROOT / "docs/figures/variants.png")
