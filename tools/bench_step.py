"""The training step's speed: the device's ceiling, the plain model, and real runs."""

import io
import json
import multiprocessing
import resource
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..checkpoints.folder import Folder
from ..model import DeltaLM, build
from ..model.catalog import outline
from ..model.plain import plain_logits
from ..trainer import hardware
from ..trainer.assembly import train
from ..trainer.job_file import job_from
from ..trainer.metrics import read_rows
from ..trainer.optimizers import make_adamw
from ..trainer.ranks import Ranks
from ..trainer.settings import Job

_TEXT_VOCAB, _VOCAB = 50_257, 50_304  # GPT-2's
_CPU_TOKENS = (2048, 4096)  # a pass, and a step; a GPU takes the job's own step
_PLAIN_GPU_TOKENS = 8192  # a pass, whose full logits then fit a 24 GB card


def step_rows(jobs: Sequence[Job], steps: int, scratch: Path) -> Iterator[dict[str, Any]]:
    device = hardware.default_device()
    name = hardware.device_name(device)
    precision = "bf16" if hardware.has_fast_bf16(device) else "fp32"
    ceiling, _ = in_own_process(_ceiling, device, hardware.DTYPES[precision])
    yield {"name": f"ceiling: {name}, {precision}", "flops": ceiling}
    peak = hardware.peak_flops(name)

    for number, asked in enumerate(jobs):
        (folder := scratch / f"job{number}").mkdir()
        job = _timed_job(asked, steps, device, precision, folder)
        flops_per_token = outline(job.model, _VOCAB).flops_per_token(job.data.context)
        variants: dict[str, tuple[Any, ...]] = {
            engine: (_real_run, job.changed("engine", name=engine), folder / engine)
            for engine in ("ddp", "deepspeed")
        }
        if job.model.kind == "slotstack":
            variants["plain eager"] = (_plain, job, device, False)
            variants["plain compiled"] = (_plain, job, device, True)
        for variant, (timing, *arguments) in variants.items():
            speed, peak_bytes = in_own_process(timing, *arguments)
            yield {
                "name": f"{asked.name}: {variant}",
                "tokens_per_s": speed,
                "mfu": peak and speed * flops_per_token / peak,
                "share_of_ceiling": speed * flops_per_token / ceiling,
                "peak_gb": peak_bytes / 1e9,
            }


def _timed_job(job: Job, steps: int, device: torch.device, precision: str, folder: Path) -> Job:
    """The job for a few steps, on made-up words with GPT-2's vocabulary size and Zipf's law."""
    context = job.data.context
    batch_tokens = job.train.batch_tokens if device.type == "cuda" else _CPU_TOKENS[1]
    batch_tokens = max(1, batch_tokens // context) * context
    words = [*map(str, range(_TEXT_VOCAB - 1)), "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    spec = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    frequencies = 1 / np.arange(1, _TEXT_VOCAB)
    shape = (steps + 3) * batch_tokens // 512 + 8, 512
    ids = np.random.default_rng(0).choice(
        len(frequencies), shape, p=frequencies / frequencies.sum()
    )
    np.savetxt(folder / "words.txt", ids, fmt="%d")
    return job_from(
        job.flat()
        | {
            "data.source": str(folder / "words.txt"),
            "data.text_documents": "lines",
            "data.tokenizer": str(folder / "tokenizer.json"),
            "data.validation_tokens": context,
            "train.steps": 1 + steps,
            "train.batch_tokens": batch_tokens,
            "train.precision": precision,
            "schedule.warmup_steps": 1 + steps,
            "schedule.decay_steps": 0,
            "wandb.mode": "disabled",
        }
    )


def in_own_process(timing: Callable[..., float], *arguments: Any) -> tuple[float, int]:
    """So that each row has its own peak memory, allocator and compiler state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, timing, *arguments).result()


def _with_peak_memory(timing: Callable[..., float], *arguments: Any) -> tuple[float, int]:
    result = timing(*arguments)
    if torch.cuda.is_available():
        return result, torch.cuda.max_memory_allocated()
    return result, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _ceiling(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = hardware.time_calls(lambda: torch.mm(a, b.T, out=out), device, count=30)
    return 2 * size**3 / min(seconds)


def _real_run(job: Job, folder: Path) -> float:
    ranks = Ranks()
    with redirect_stdout(io.StringIO()):
        train(job.changed("run", dir=str(folder)), ranks, time.monotonic())
    ranks.close()
    speeds = [row["tokens_per_s"] for row in read_rows(Folder(str(folder)))]
    shutil.rmtree(folder)
    return statistics.median(speeds[1:])


def _plain(job: Job, device: torch.device, is_compiled: bool) -> float:
    model = build(job.model, _VOCAB).to(device)
    assert isinstance(model, DeltaLM)
    optimizer = make_adamw(model, job.optimizer)
    rows = max(
        1, (_PLAIN_GPU_TOKENS if device.type == "cuda" else _CPU_TOKENS[0]) // job.data.context
    )
    passes = torch.randint(_VOCAB, (job.batch_rows, job.data.context + 1), device=device).split(
        rows
    )

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=job.train.precision == "bf16"):
            logits = plain_logits(model, windows[:, :-1])
            return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    run = torch.compile(loss_of) if is_compiled else loss_of

    def step() -> None:
        for windows in passes:
            (run(windows) / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        model.project()

    seconds = hardware.time_calls(step, device, job.train.steps)
    return job.train.batch_tokens / statistics.median(seconds[1:])
