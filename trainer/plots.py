"""Pictures of diagnostics, for wandb and the report alike."""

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


def _heat_map(axes: Axes, rows: Rows, title: str, x_label: str, y_label: str, **style: Any) -> None:
    """Row 0 is layer 1. Rows may be ragged."""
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
    """Head RMS and, for a slot-stack, norm-share beside causal dependence."""
    has_gates = "causal" in dump
    figure = Figure((11 if has_gates else 4, 3), layout="constrained")
    *gates, heads = figure.subplots(1, 3 if has_gates else 1, squeeze=False)[0]
    if has_gates:
        labels = "source slot", "gate of layer"
        _heat_map(gates[0], dump["norm_share"], "norm-share", *labels, vmin=0, vmax=1)
        # Fixed, so that dumps can be compared, and logarithmic, as effects span decades.
        scale = SymLogNorm(linthresh=0.01, vmin=0, vmax=10)
        _heat_map(gates[1], dump["causal"], "causal: rise in loss (nats)", *labels, norm=scale)
    _heat_map(heads, dump["head_rms"], "head RMS", "head", "layer", vmin=0)
    return figure
