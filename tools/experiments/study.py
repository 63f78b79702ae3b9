"""`slotstack study` tunes each variant's learning rate, repeats the best, and compares them."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
)
from tabulate import tabulate

from ...checkpoints.folder import Folder
from ...data.tokenizer import load_tokenizer
from ...model.catalog import build_on_meta
from ...trainer.config.changes import differences
from ...trainer.config.job_file import find_file, load_job
from ...trainer.config.yaml_io import parse_yaml, read_settings
from ...trainer.errors import JobError, Reported, RunFailed, storage_errors
from ...trainer.launch import keep_compiled_code
from ...trainer.run.folder import RunFolder
from ...trainer.run.start import is_finished
from ...trainer.run.status import read_status
from ..reporting.report import write_report
from ..runs.record import Record
from ..runs.trained import Trained
from ..spawn import spawn
from .compare import PARAMETER_TOLERANCE, are_matched, compare
from .compare import describe as describe_comparison
from .measures import MEASURES

Overrides = list[str]  # each `key=value`
_SHARED = ("data.", "train.steps", "train.batch_tokens", "train.skip_steps")


class Variant(BaseModel, frozen=True, extra="forbid"):
    job: str
    settings: Overrides = []


class Study(BaseModel, frozen=True, extra="forbid"):
    """The first variant is compared against each of the others."""

    variants: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Variant] = Field(min_length=2)
    learning_rates: set[PositiveFloat] = set()  # none: each job keeps its own
    seeds: set[NonNegativeInt] = Field(min_length=1)
    settings: Overrides = []  # for every run
    sweep_settings: Overrides = []  # for the sweep's runs too, such as fewer steps
    parameter_tolerance: NonNegativeFloat = PARAMETER_TOLERANCE
    measure: Literal["positions", "recall"] | None = None


@dataclass(frozen=True)
class _Run:
    job: str
    overrides: list[str]
    url: str


def run_study(
    name: str, overrides: Sequence[str], out: str | None, ranks: int, say: Callable[[str], object]
) -> dict[str, Any]:
    """Run a study. Whatever has finished is not run again, so the same command resumes it."""
    keep_compiled_code()  # or the ranks would inherit torch's own choice
    path = find_file(name, Path(), subfolder="studies")
    study, out = _read(path), (out or f"runs/{path.stem}").rstrip("/")
    learning_rates, seeds = sorted(study.learning_rates), sorted(study.seeds)

    def run_of(variant: str, lr: float | None, seed: int, is_sweep: bool) -> _Run:
        chosen = study.variants[variant]
        extra = study.sweep_settings if is_sweep else []
        # Without settings of its own, the sweep's best run is also the first seed's.
        parts = variant, extra and "sweep", lr and f"lr{lr:g}", f"seed{seed}"
        url = f"{out}/{'-'.join(str(part) for part in parts if part)}"
        own = [*[f"optimizer.lr={lr}"] * bool(lr), f"run.seed={seed}", f"run.dir={url}"]
        settings = [*study.settings, *chosen.settings, *overrides, *extra, *own]
        return _Run(str(find_file(chosen.job, path.parent, but=path)), settings, url)

    for is_sweep in (True, False):
        firsts = [run_of(each, None, seeds[0], is_sweep) for each in study.variants]
        _check_fair(firsts, study.parameter_tolerance)
    sweeps: dict[str, dict[str, Any]] = {}
    finals = {}
    for variant in study.variants if learning_rates else ():
        losses = {
            lr: _final_loss(run_of(variant, lr, seeds[0], True), ranks, say)
            for lr in learning_rates
        }
        best = min(learning_rates, key=losses.__getitem__)
        if losses[best] == math.inf:
            raise RunFailed(f"{variant} diverged at every learning rate; try lower ones")
        sweeps[variant] = {
            "val_loss": {f"{r:g}": loss if loss < math.inf else None for r, loss in losses.items()},
            "best": best,
            "is_at_edge": best in (learning_rates[0], learning_rates[-1]),
        }
    for variant in study.variants:
        runs = [run_of(variant, sweeps.get(variant, {}).get("best"), s, False) for s in seeds]
        for run in runs:
            _final_loss(run, ranks, say)
        finals[variant] = [Record.of(run.url) for run in runs]

    first, *others = study.variants
    comparisons = {
        other: compare(finals[first], finals[other], (first, other), study.parameter_tolerance)
        for other in others
    }
    figures = {variant: _figures(records, study.measure) for variant, records in finals.items()}
    result = {"sweeps": sweeps, "comparisons": comparisons, "figures": figures}
    with storage_errors(out):
        Folder(out).write("study.json", json.dumps(result, indent=1).encode())
    for other, comparison in comparisons.items():
        page = f"{out}/{first}-against-{other}.html"
        write_report([*finals[first], *finals[other]], page, comparison)
    say(f"study.json and the report are in {out}")
    return result


def _figures(records: Sequence[Record], measure: str | None) -> dict[str, list[float]]:
    """Return each figure of one variant, by seed."""
    by_seed = [
        {"val_loss": record.rows[-1]["val_loss"]}
        | (MEASURES[measure](Trained.open(record.name)) if measure else {})
        for record in records
    ]
    return {name: [each[name] for each in by_seed] for name in by_seed[0]}


def _read(path: Path) -> Study:
    try:
        return Study.model_validate(parse_yaml(read_settings(path), str(path)))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise JobError(f"{path}: {'; '.join(problems)}") from None


def _check_fair(runs: Sequence[_Run], tolerance: float) -> None:
    """Refuse now what the comparison would refuse once the runs had been paid for."""
    jobs = [load_job(run.job, run.overrides) for run in runs]
    for other in jobs[1:]:
        changes = differences(jobs[0], other)
        if unlike := [text for key, text in changes.items() if key.startswith(_SHARED)]:
            raise JobError(f"the variants would not get the same batches: {', '.join(unlike)}")
    vocab_size = load_tokenizer(jobs[0].data).vocab_size
    sizes = [build_on_meta(job.model, vocab_size).parameter_count() for job in jobs]
    if not are_matched(sizes, tolerance):
        raise JobError(f"the variants differ in parameters: {', '.join(f'{n:,}' for n in sizes)}")


def _final_loss(run: _Run, ranks: int, say: Callable[[str], object]) -> float:
    """Train the run unless it has finished. Infinite if it diverged."""
    job = load_job(run.job, run.overrides)
    with storage_errors(run.url):
        is_done = is_finished(job, RunFolder(run.url))
    if not is_done and not _has_diverged(run.url):
        say(f"training {run.url}")
        code = spawn("slotstack.trainer.launch", [run.job, *run.overrides], ranks)
        if code and not _has_diverged(run.url):
            raise Reported(code)
    if _has_diverged(run.url):
        return math.inf
    record = Record.of(run.url)
    if record.status.state != "done":
        say(f"{run.url} was stopped; run the same command to go on with the study")
        raise Reported(0)
    return record.rows[-1]["val_loss"] or math.inf


def _has_diverged(url: str) -> bool:
    status = read_status(Folder(url))
    return bool(status and status.diverged)


def describe(result: dict[str, Any]) -> str:
    parts = []
    for variant, sweep in result["sweeps"].items():
        tried = ", ".join(
            f"{lr}: {'diverged' if loss is None else format(loss, '.4f')}"
            for lr, loss in sweep["val_loss"].items()
        )
        edge = ", at the edge of the sweep, so a better one may lie beyond" * sweep["is_at_edge"]
        parts.append(f"{variant}: the best rate is {sweep['best']:g}{edge} ({tried})")
    rows = [
        {"mean ± deviation": variant} | {name: _spread(values) for name, values in figures.items()}
        for variant, figures in result["figures"].items()
    ]
    comparisons = map(describe_comparison, result["comparisons"].values())
    summary = tabulate(rows, "keys", disable_numparse=True)
    return "\n\n".join(filter(None, ["\n".join(parts), *comparisons, summary]))


def _spread(values: Sequence[float]) -> str:
    mean = f"{statistics.fmean(values):.4f}"
    return f"{mean} ± {statistics.stdev(values):.4f}" if values[1:] else mean
