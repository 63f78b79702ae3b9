"""A table is the one form for results, which the terminal prints and the report also draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tabulate import tabulate


def head_name(layer: int, head: int) -> str:
    return f"L{layer}h{head}"


def _text(value: Any, form: str) -> str:
    if isinstance(value, dict):
        return "{value:.3g} ({low:.3g} to {high:.3g})".format(**value)
    return format(value, form) if isinstance(value, float) else "" if value is None else str(value)


@dataclass(frozen=True)
class Table:
    title: str
    rows: Mapping[str, Mapping[str, Any]]  # by the row's label, then the column's
    form: str = ".3f"
    picture: Literal["map", "lines", "bars"] | None = None

    @property
    def columns(self) -> list[str]:
        return list({column: None for row in self.rows.values() for column in row})

    def cells(self) -> list[list[str]]:
        """Return the cells as text, with the heading first."""
        return [["", *self.columns]] + [
            [label, *(_text(row.get(column), self.form) for column in self.columns)]
            for label, row in self.rows.items()
        ]

    def __str__(self) -> str:
        if not self.rows:
            return self.title
        align = ["left", *["right"] * len(self.columns)]
        body = tabulate(self.cells(), "firstrow", disable_numparse=True, colalign=align)
        return f"{self.title}\n{body}"


def layer_map(title: str, grid: Sequence[Sequence[float]], column: str = "h") -> Table:
    rows = {
        f"L{layer}": {f"{column}{number}": value for number, value in enumerate(row)}
        for layer, row in enumerate(grid, start=1)
    }
    return Table(title, rows, picture="map")


def by_head(grids: Mapping[str, Sequence[Sequence[float]]]) -> dict[str, dict[str, float]]:
    """Turn several layer-by-head grids into one row for each head."""
    first = next(iter(grids.values()))
    return {
        head_name(layer + 1, head): {name: grid[layer][head] for name, grid in grids.items()}
        for layer, row in enumerate(first)
        for head in range(len(row))
    }
