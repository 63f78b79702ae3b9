"""From a job to a trainer that is ready to run."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.store import WEIGHTS_FILE
from ..data.loader import Loader
from ..data.order.held_out import CorpusStatistics, Validation
from ..model import LanguageModel, build
from ..model.catalog import build_on_meta
from ..model.fast.jit import compile_error, compiled, eager, recomputing
from .config.job import Job
from .distributed import hardware
from .distributed.ddp import DDPEngine
from .distributed.engine import Engine
from .distributed.ranks import Ranks
from .distributed.zero import ZeroEngine
from .errors import JobError, storage_errors
from .loop import Trainer
from .memory import largest_micro_batch
from .monitoring.spikes import SpikeDetector
from .run.context import Control
from .run.folder import RunFolder
from .run.lock import RunLock
from .run.recorder import Lead
from .run.start import Start, check_budget, find_start, is_finished, start_reading
from .step import Split, StepLoss
from .validation import Validator

log = logging.getLogger(__name__)


_OPENING = (
    "{parameters:,} parameters in {precision} on {ranks} x {device} ({engine}); "
    "a step is {passes_a_step} x {micro_batch} sequences a rank"
)


def train(job: Job, ranks: Ranks, launched: float) -> None:
    """Start, resume, or find that there is nothing left to do. `launched` is monotonic time."""
    if ranks.ask(job, _is_finished):
        return
    _assemble(job, ranks, launched).run()


def _is_finished(job: Job) -> bool:
    with storage_errors(job.run.dir):
        if finished := is_finished(job, RunFolder(job.run.dir)):
            log.info("%s is finished; there is nothing to do", job.run.dir)
        return finished


def _look(job: Job) -> tuple[RunLock, Start]:
    with storage_errors(job.run.dir):
        folder = RunFolder(job.run.dir)
        return RunLock(folder), find_start(job, folder)


def _assemble(asked: Job, ranks: Ranks, launched: float) -> Trainer:
    # Whatever may be None below is held by the lead alone.
    lock, start = ranks.on_lead(lambda: _look(asked), is_reading=True) or (None, None)
    reader = start_reading(start) if start else None
    job, step, tokenizer = ranks.ask(start, lambda at: (at.job, at.step, at.tokenizer))
    spikes = ranks.ask(start, lambda at: SpikeDetector(at.rows, job.diagnostics.spike_dumps))
    validation, survey = ranks.ask(reader, Loader.held_out, is_reading=True)
    if survey:
        ranks.ask(start, partial(check_budget, survey=survey))
    engine = engine_at(start, survey, ranks)
    notes = _notes(job, engine.step_loss, ranks, validation, survey)

    def open_run() -> Lead:
        assert start and lock and reader
        lead = Lead(start, lock, reader, spikes, notes)
        _announce(start, notes)
        return lead

    lead = ranks.on_lead(open_run)
    validator = Validator(validation, tokenizer, engine.step_loss)
    control = Control(job.run, launched, ranks, lead)
    return Trainer(job, step, engine, validator, spikes, control, lead)


def engine_at(start: Start | None, survey: CorpusStatistics | None, ranks: Ranks) -> Engine:
    """On every rank, the model and the optimizer as they are at the lead's start."""
    job, step, vocab_size = ranks.ask(start, lambda at: (at.job, at.step, at.tokenizer.vocab_size))
    require_compiler(job, ranks)
    model = build_on_meta(job.model, vocab_size)
    _fill(model, _starting_parameters(start, survey) if start else None, ranks)
    engine = make_engine(make_step_loss(model, job, ranks), job, ranks)
    if step:
        engine.load_optimizer(start.checkpoint if start else None)
    return engine


def _starting_parameters(start: Start, survey: CorpusStatistics | None) -> Mapping[str, Tensor]:
    if start.checkpoint:
        return start.checkpoint.tensors[WEIGHTS_FILE]
    assert survey
    torch.manual_seed(start.job.run.seed)  # drawn on the CPU, so the same for any device
    model = build(start.job.model, start.tokenizer.vocab_size)
    model.start_from_prior(torch.from_numpy(survey.log_frequencies))
    return model.state_dict()


def _fill(model: LanguageModel, parameters: Mapping[str, Tensor] | None, ranks: Ranks) -> None:
    """Give every rank's outline the lead's parameters, on its own device."""
    spread = {
        name: ranks.broadcast(parameters[name] if parameters else None, blank.shape, blank.dtype)
        for name, blank in model.state_dict().items()
    }
    model.load_state_dict(spread, assign=True)


def _notes(
    job: Job,
    step_loss: StepLoss,
    ranks: Ranks,
    validation: Validation,
    survey: CorpusStatistics | None,
) -> dict[str, Any]:
    """What job.yaml records beside the settings."""
    notes = {
        "parameters": step_loss.model.parameter_count(),
        "flops_per_token": step_loss.model.flops_per_token(job.data.context),
        "device": hardware.device_name(ranks.device),
        "ranks": ranks.world_size,
        "precision": hardware.PRECISIONS[step_loss.dtype],
        "micro_batch": step_loss.split.micro_batch,
        "passes_a_step": step_loss.split.accumulation_steps(job.batch_rows),
        "validation_hash": validation.text.digest(),
    }
    if survey:
        notes["training_tokens"] = survey.training_tokens
        notes["unigram_val_loss"] = survey.unigram_loss(validation.text.targets)
    return notes


def _announce(start: Start, notes: dict[str, Any]) -> None:
    log.info("%s", _OPENING.format(engine=start.job.engine.name, **notes))
    if start.step:
        log.info("resuming from step %d", start.step)
    else:
        log.info("the unigram prior alone has val_loss %.4f", notes["unigram_val_loss"])
    if start.changes:
        log.info("changed since then: %s", ", ".join(start.changes))


def require_compiler(job: Job, ranks: Ranks) -> None:
    """Raise on every rank if the job compiles and any rank cannot."""
    if job.train.compile and (
        causes := [*filter(None, ranks.all_gather(compile_error(ranks.device)))]
    ):
        raise JobError(
            f"torch.compile does not work here: {causes[0]}\nIt needs g++ and Python's headers "
            "(on Debian and Ubuntu: apt install g++ python3-dev). Or set train.compile=false"
        )


def auto_precision(ranks: Ranks) -> str:
    """Return bf16 if every rank's device has it in hardware, and else fp32."""
    (any_lacks_it,) = ranks.all_reduce_max(not hardware.has_fast_bf16(ranks.device))
    return "fp32" if any_lacks_it else "bf16"


def make_step_loss(model: LanguageModel, job: Job, ranks: Ranks) -> StepLoss:
    precision, most = job.train.precision, job.train.micro_batch
    dtype = hardware.DTYPES[auto_precision(ranks) if precision == "auto" else precision]
    if most == "auto":
        memory = hardware.usable_memory(ranks.device)
        (negated,) = ranks.all_reduce_max(-largest_micro_batch(model, dtype, job, memory))
        most = -negated
    split = Split.even(ranks.rank, ranks.world_size, job.batch_rows, most)
    jit = compiled if job.train.compile else eager
    return StepLoss(model, split, dtype, recomputing(jit) if job.train.recompute else jit)


def make_engine(step_loss: StepLoss, job: Job, ranks: Ranks) -> Engine:
    return (ZeroEngine if job.engine.name == "deepspeed" else DDPEngine)(step_loss, job, ranks)
