"""`slotstack bench`: rows of measurements, each given as soon as it is made."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..trainer.job_file import load_job
from .bench_data import data_rows
from .bench_step import step_rows

_COLUMNS = {
    "tokens_per_s": "{:>12,.0f} tokens/s",
    "flops": "{:.3g} FLOP/s",
    "mfu": "MFU {:.1%}",
    "share_of_ceiling": "{:.0%} of the ceiling",
    "peak_gb": "peak {:.1f} GB",
}


def measure(
    only: str | None, sizes: Sequence[str], steps: int, text: str, tokenizer: str
) -> Iterator[dict[str, Any]]:
    jobs = [load_job(size) for size in sizes]
    with tempfile.TemporaryDirectory() as scratch:
        if only != "data":
            yield from step_rows(jobs, steps, Path(scratch))
        if only != "step":
            yield from data_rows(text, tokenizer, Path(scratch))


def describe(row: dict[str, Any]) -> str:
    figures = (form.format(row[key]) for key, form in _COLUMNS.items() if row.get(key))
    return f"{row['name']:<44}{'  '.join(figures)}"
