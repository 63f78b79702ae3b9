"""These functions draw diagnostics, for wandb and the report alike."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Rows = Sequence[Sequence[float | None]]


def png(figure: Figure) -> io.BytesIO:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture


def heat_map(axes: Axes, rows: Rows, title: str, x_label: str, y_label: str, **style: Any) -> None:
    """Draw rows, which may be ragged, with the first as layer 1."""
    grid = np.full((len(rows), max(map(len, rows))), np.nan)
    for line, row in zip(grid, rows, strict=True):
        line[: len(row)] = np.array(row, float)
    height, width = grid.shape
    image = axes.imshow(grid, extent=(-0.5, width - 0.5, height + 0.5, 0.5), aspect="auto", **style)
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.figure.colorbar(image)


def heat_maps(dump: dict[str, Any]) -> Figure:
    """Draw the heads' RMS, beside what only this architecture has."""
    panels = 3 if "causal" in dump else 4 if "half_lives" in dump else 1
    figure = Figure((min(11, 4 * panels), 3), layout="constrained")
    *own, heads = figure.subplots(1, panels, squeeze=False)[0]
    if "causal" in dump:
        labels = "source slot", "gate of layer"
        heat_map(own[0], dump["norm_share"], "norm-share", *labels, vmin=0, vmax=1)
        # Fixed, so that dumps can be compared, and logarithmic, as effects span decades.
        scale = SymLogNorm(linthresh=0.01, vmin=0, vmax=10)
        heat_map(own[1], dump["causal"], "causal: rise in loss (nats)", *labels, norm=scale)
    elif "half_lives" in dump:
        titles = {"half_lives": "half-life (tokens)", "write_use": "written", "read_use": "read"}
        for axes, (key, title) in zip(own, titles.items(), strict=True):
            rows = [head for layer in dump[key] for head in layer]
            norm = "log" if key == "half_lives" else "linear"
            heat_map(axes, rows, title, "memory slot", "heads, layer by layer", norm=norm)
    heat_map(heads, dump["head_rms"], "head RMS", "head", "layer", vmin=0)
    return figure
