"""`slotstack bench`: rows of measurements, each given as soon as it is made."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..trainer.job_file import load_job
from .bench_data import data_rows
from .bench_step import step_rows

# Each architecture at three sizes, the most telling first.
_JOBS = (
    *("delta_236m", "baseline_236m", "zeropoint_236m"),
    *("delta_48m", "baseline_48m", "zeropoint_48m"),
    *("tiny", "tiny_baseline", "zeropoint_char"),
)
_GPU_SECONDS = 400  # a GPU is paid for, so the default set begins no row after this long
_COLUMNS = {
    "tokens_per_s": "{:>12,.0f} tokens/s",
    "flops": "{:.3g} FLOP/s",
    "mfu": "MFU {:.1%}",
    "share_of_ceiling": "{:.0%} of the ceiling",
    "peak_gb": "peak {:.1f} GB",
    "kept_mb": "{:,.1f} MB of activations a sequence",
    "matrix_share": "{:.0%} of the time in matrix products and attention",
    "left_out": "left out for time; name the job with --size",
}


def measure(
    only: str | None,
    sizes: Sequence[str],
    overrides: Sequence[str],
    steps: int,
    traces: Path | None,
    text: str,
    tokenizer: str,
) -> Iterator[dict[str, Any]]:
    jobs = [load_job(size, overrides) for size in sizes or _JOBS]
    is_hurried = torch.cuda.is_available() and not sizes
    deadline = time.monotonic() + (_GPU_SECONDS if is_hurried else math.inf)
    with tempfile.TemporaryDirectory() as scratch:
        if only != "step":
            yield from data_rows(text, tokenizer, Path(scratch))
        if only != "data":
            yield from step_rows(jobs, steps, traces, deadline, Path(scratch))


def describe(row: dict[str, Any]) -> str:
    figures = (form.format(row[key]) for key, form in _COLUMNS.items() if row.get(key))
    return f"{row['name']:<36}{'  '.join(figures)}"
