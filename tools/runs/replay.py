"""`slotstack replay` rebuilds one step's gradient, and takes it apart by sequence and parameter."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from ...trainer.config.job import Job
from ...trainer.config.job_file import load_job
from ...trainer.distributed.engine import Engine
from ...trainer.distributed.ranks import Ranks
from ...trainer.errors import JobError, storage_errors
from ...trainer.monitoring.diagnostics import gradient_norms
from ...trainer.monitoring.metrics import Row, finite, read_rows
from ...trainer.monitoring.spikes import worst_sequences
from ...trainer.run.context import Run
from ...trainer.run.folder import RunFolder
from ...trainer.run.start import Start, fresh_start, start_from
from ...trainer.step import Split

_SHOWN = 5


def replay(request: dict[str, Any], ranks: Ranks) -> Iterator[dict[str, Any]]:
    """Run on every rank, and yield the result on rank 0. Nothing in the run is written to."""
    step = request["step"]
    job, recorded = ranks.run_on_rank0(lambda: _job_and_row(**request), may_be_slow=True)
    ranks.watchdog.minutes = job.run.hang_minutes
    with Run(job, ranks, replay_from=partial(_start_before, step)) as run:
        engine, from_step = run.engine, run.step
        is_quiet = None if ranks.is_rank0 else True
        for _ in trange(from_step, step, desc="catching up", disable=is_quiet):
            if (batch := run.next_batch()) is None:
                return  # leaving the block raises the loader's error
            if run.step < step and run.step not in job.train.skip_steps:
                engine.update(engine.backward(batch), run.job.lr_schedule.lr(run.step))
        assert batch is not None
        gradient = engine.backward(batch)
        norms = gradient_norms(engine)
        losses, lengths, shares = _by_sequence(engine, batch, gradient.norm)
    if not run.batch:
        return
    sequences = worst_sequences(
        shares if gradient.is_finite else lengths, run.batch, run.tokenizer, _SHOWN
    )
    for each in sequences:
        row = each["row"]
        each |= {"loss": losses[row], "gradient_norm": lengths[row], "share": shares[row]}
    yield finite(
        {
            "step": step,
            "from_step": from_step,
            "loss": gradient.loss,
            "grad_norm": gradient.norm,
            "recorded_grad_norm": recorded.get("grad_norm"),
            "is_the_recorded_batch": run.batch.batch_hash == recorded["batch_hash"],
            **norms,
            "sequence_shares": shares,
            "sequences": sequences,
        }
    )


def _job_and_row(run: str, step: int, overrides: list[str]) -> tuple[Job, Row]:
    # Under the ddp engine every rank has the whole gradient to compare its sequences' with.
    job = load_job(run, overrides).changed("engine", name="ddp")
    with storage_errors(run):
        rows = {row["step"]: row for row in read_rows(RunFolder(run)) if "batch_hash" in row}
    if step not in rows:
        raise JobError(f"{run} has recorded steps up to {max(rows, default=0)}, and not {step}")
    return job.changed("run", dir=run, stop_at_step=None, time_limit_minutes=None), rows[step]


def _start_before(step: int, job: Job, folder: RunFolder) -> Start:
    if earlier := [saved for saved in folder.checkpoints.steps() if saved < step]:
        return start_from(job, folder, folder.checkpoints.chosen(earlier[-1]))
    if origin := folder.notes().get("branched_from"):
        raise JobError(f"{folder.url} has no checkpoint before step {step}; try {origin['run']}")
    held_out = folder.validation_set()
    return replace(fresh_start(job, folder, folder.source_record()), validation_set=held_out)


def _by_sequence(engine: Engine, batch: Tensor, norm: float) -> list[list[float]]:
    """Return each row's loss, the length of its part of the gradient, and its share of the whole.

    A share is the part's projection on the whole gradient, so the shares add up to 1.
    """
    step, ranks, rows = engine.step_loss, engine.ranks, batch.shape[1]
    parameters = list(step.model.parameters())
    figures = torch.zeros(3, rows, dtype=torch.float64)
    for row in range(ranks.rank, rows, ranks.world_size):
        ranks.watchdog.feed()
        loss = step(*batch[:, row : row + 1], Split(0, 1, 1))
        parts = torch.autograd.grad(loss / rows, parameters)
        wholes = map(engine.gradient_of, parameters)
        along = sum((part * whole).sum() for part, whole in zip(parts, wholes, strict=True))
        length = torch.nn.utils.get_total_norm(parts)
        figures[:, row] = torch.tensor([loss.item(), length.item(), float(along / norm / norm)])
    return [ranks.all_reduce(each) for each in figures.tolist()]


def describe(result: dict[str, Any]) -> str:
    def number(value: float | None, spec: str = ".4g") -> str:
        return "not finite" if value is None else format(value, spec)

    norms = result["gradient_norms"]
    largest = sorted(norms, key=lambda name: (norms[name] is not None, -(norms[name] or 0)))
    lines = [
        f"step {result['step']}, rebuilt from step {result['from_step']}: gradient norm "
        f"{number(result['grad_norm'])} (recorded: {number(result['recorded_grad_norm'])})",
        *([] if result["is_the_recorded_batch"] else ["this is NOT the batch that was recorded"]),
        "\nlargest gradients:",
        *(f"  {name:<24}{number(norms[name])}" for name in largest[:_SHOWN]),
        "\nsequences, by their share of the gradient:",
    ]
    for each in result["sequences"]:
        origins = "; ".join(
            "{file} piece {piece} #{document}".format(**d) for d in each["documents"]
        )
        lines += [
            f"  row {each['row']}: share {number(each['share'], '.1%')}, "
            f"loss {number(each['loss'])}, from {origins!r}",
            f"    {each['text'][:200]!r}",  # repr keeps a corpus's escape codes off the terminal
        ]
    return "\n".join(lines)
