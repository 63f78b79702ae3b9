"""`slotstack compare` says whether two sets of runs may be compared, and whether they differ."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from tabulate import tabulate

from ...data.probes import PROBES
from ...trainer.config.changes import differences
from ...trainer.errors import JobError
from ..runs.record import Record

PARAMETER_TOLERANCE = 0.01
_CONFIDENCE = 0.95
_RESAMPLES = 4000
_LEAST_DOCUMENTS = 2
# What makes the runs on one side different models, and not one model under several seeds.
_RECIPE = ("model.", "optimizer.", "schedule.", "train.clip")

Interval = tuple[float, float]


def document_interval(
    summed_gaps: NDArray[np.float64], tokens: NDArray[np.float64], resamples: int = _RESAMPLES
) -> Interval:
    """Bound the gap in nats a token, by resampling whole documents, whose tokens go together."""
    result = stats.bootstrap(
        (summed_gaps, tokens),
        lambda gaps, counts, axis: gaps.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=resamples,
        batch=200,
        confidence_level=_CONFIDENCE,
        method="percentile",
        rng=0,
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def seed_interval(gaps: Sequence[float]) -> Interval | None:
    if len(gaps) < 2:
        return None
    reach = stats.t.ppf((1 + _CONFIDENCE) / 2, len(gaps) - 1) * stats.sem(gaps)
    return statistics.fmean(gaps) - float(reach), statistics.fmean(gaps) + float(reach)


def compare(
    runs: Sequence[Record],
    against: Sequence[Record],
    labels: tuple[str, str] | None = None,
    tolerance: float = PARAMETER_TOLERANCE,
) -> dict[str, Any]:
    """Compare two sides. A positive gap means that `runs` have the higher loss."""
    pairs = _fair_pairs(runs, against, tolerance)
    ours, theirs = labels or (
        side[0].name + " and others" * (len(side) > 1) for side in (runs, against)
    )
    tokens = np.array(_validation(runs[0])["tokens"], float)
    by_seed = np.array(
        [
            np.subtract(_validation(a)["summed_loss"], _validation(b)["summed_loss"])
            for a, b in pairs
        ]
    )
    gaps = (by_seed.sum(axis=1) / tokens.sum()).tolist()
    result = {
        "gap": statistics.fmean(gaps),
        "documents": len(tokens),
        "document_interval": document_interval(by_seed.mean(axis=0), tokens),
        "seeds": [a.job.run.seed for a, _ in pairs],
        "gap_by_seed": gaps,
        "seed_interval": seed_interval(gaps),
        "runs": _side([a for a, _ in pairs], ours),
        "against": _side([b for _, b in pairs], theirs),
    }
    # The ZeroPoint paper's rule, which does not pair the seeds.
    deviations = [result[side]["seed_deviation"] for side in ("runs", "against")]
    two_deviations = 2 * max(deviations) if pairs[1:] else None
    return result | {"two_deviations": two_deviations, "verdict": verdict(result)}


def verdict(result: dict[str, Any]) -> str:
    by_documents, by_seeds = result["document_interval"], result["seed_interval"]
    if any(low <= 0 <= high for low, high in filter(None, (by_documents, by_seeds))):
        text = "no detectable difference"
    else:
        better = result["against" if result["gap"] > 0 else "runs"]["label"]
        text = f"{better} has the lower loss, by {abs(result['gap']):.4f} nats a token"
    return text if by_seeds else f"{text}; one seed cannot show seed noise"


def _validation(record: Record) -> dict[str, Any]:
    if record.status.state != "done" or not record.validation:
        raise JobError(
            f"{record.name} is {record.status.state} at step {record.status.step} of "
            f"{record.status.steps}; only finished runs can be compared"
        )
    if record.validation["step"] != record.status.step or None in record.validation["summed_loss"]:
        raise JobError(f"{record.name} has no finite validation loss for its last step")
    if len(record.validation["tokens"]) < _LEAST_DOCUMENTS:
        raise JobError(f"{record.name} validates on one document, which gives no interval")
    return record.validation


def _fair_pairs(
    runs: Sequence[Record], against: Sequence[Record], tolerance: float
) -> list[tuple[Record, Record]]:
    """Pair the runs by seed, which is what gives two runs the same batches."""
    for record in (*runs, *against):
        _validation(record)
    faults = [
        fault for other in (*runs[1:], *against) for fault in _unlike(runs[0], other, tolerance)
    ]
    sides = []
    for side in (runs, against):
        sides.append({record.job.run.seed: record for record in side})
        if len(sides[-1]) < len(side):
            faults.append(f"a seed stands twice among {', '.join(each.name for each in side)}")
        for other in side[1:]:
            changes = differences(side[0].job, other.job)
            if mixed := [text for key, text in changes.items() if key.startswith(_RECIPE)]:
                faults.append(
                    f"{side[0].name} and {other.name} are on one side: {', '.join(mixed)}"
                )
    ours, theirs = sides
    if ours.keys() != theirs.keys():
        faults.append(f"the seeds differ, and so the batches: {sorted(ours)} and {sorted(theirs)}")
    pairs = [(ours[seed], theirs[seed]) for seed in sorted(ours.keys() & theirs.keys())]
    for a, b in pairs:
        steps = (
            x["step"]
            for x, y in _in_step([a, b], "batch_hash")
            if x["batch_hash"] != y["batch_hash"]
        )
        if step := next(steps, None):
            faults.append(f"{a.name} and {b.name} had different batches, from step {step}")
    if faults:
        raise JobError("this comparison would not be fair: " + "; ".join(faults))
    return pairs


def _in_step(records: Sequence[Record], key: str) -> list[list[dict[str, Any]]]:
    """Return the runs' rows side by side, for the steps at which all of them have this key."""
    by_step = [{row["step"]: row for row in r.rows if row.get(key) is not None} for r in records]
    steps = sorted(set.intersection(*map(set, by_step)))
    return [[rows[step] for rows in by_step] for step in steps]


def are_matched(parameter_counts: Sequence[int], tolerance: float) -> bool:
    return max(parameter_counts) <= (1 + tolerance) * min(parameter_counts)


def _unlike(a: Record, b: Record, tolerance: float) -> list[str]:
    def facts(record: Record) -> dict[str, Any]:
        return {
            "tokens": f"{record.rows[-1]['tokens']:,}",
            "tokenizers": record.notes["tokenizer_fingerprint"],
            "validation sets": record.notes["validation_hash"],
            "skipped steps": record.job.train.skip_steps,
        }

    ours, theirs = facts(a), facts(b)
    unlike = [f"{key} ({ours[key]} and {theirs[key]})" for key in ours if ours[key] != theirs[key]]
    sizes = a.notes["parameters"], b.notes["parameters"]
    if not are_matched(sizes, tolerance):
        unlike.insert(0, f"parameters ({sizes[0]:,} and {sizes[1]:,})")
    return [f"{a.name} and {b.name} differ in {', '.join(unlike)}"] if unlike else []


def _side(records: Sequence[Record], label: str) -> dict[str, Any]:
    first, lasts = records[0], [record.rows[-1] for record in records]
    losses = [row["val_loss"] for row in lasts]
    flops_per_token = first.notes["flops_per_token"]

    def mean(key: str, rows: Sequence[dict[str, Any]] = lasts) -> float:
        return statistics.fmean(row[key] for row in rows)

    return {
        "label": label,
        "names": [record.name for record in records],
        "kind": first.job.model.kind,
        "parameters": first.notes["parameters"],
        "lr": first.job.optimizer.lr,
        "val_loss": statistics.fmean(losses),
        "val_loss_by_seed": losses,
        "seed_deviation": statistics.stdev(losses) if losses[1:] else None,
        "tokens": lasts[0]["tokens"],
        "flops": lasts[0]["tokens"] * flops_per_token,
        "seconds": mean("elapsed_s"),
        "hardware": sorted({"{ranks} x {device}".format(**record.notes) for record in records}),
        "spikes": sum(len(record.spike_steps()) for record in records),
        "probe_accuracy": {
            name: mean(key) for name in PROBES if (key := f"probe/{name}/accuracy") in lasts[0]
        },
        "curve": [
            {
                "tokens": rows[0]["tokens"],
                "flops": rows[0]["tokens"] * flops_per_token,
                "seconds": mean("elapsed_s", rows),
                "val_loss": mean("val_loss", rows),
            }
            for rows in _in_step(records, "val_loss")
        ],
    }


def table(result: dict[str, Any]) -> list[list[str]]:
    """Return a heading, and then a row for each figure of the two sides."""

    def cells(side: dict[str, Any]) -> dict[str, str]:
        deviation = side["seed_deviation"]
        return {
            "": side["label"],
            "architecture": side["kind"],
            "parameters": f"{side['parameters']:,}",
            "learning rate": f"{side['lr']:g}",
            "val_loss": f"{side['val_loss']:.4f}",
            "deviation over seeds": "unknown" if deviation is None else f"{deviation:.4f}",
            "tokens": f"{side['tokens']:,}",
            "FLOPs": f"{side['flops']:.3g}",
            "wall time": f"{side['seconds']:,.0f} s on {', '.join(side['hardware'])}",
            "spikes": str(side["spikes"]),
            **{f"probe {name}": f"{value:.1%}" for name, value in side["probe_accuracy"].items()},
        }

    ours, theirs = cells(result["runs"]), cells(result["against"])
    return [[key, ours[key], theirs[key]] for key in ours]


def findings(result: dict[str, Any]) -> list[str]:
    def span(interval: Interval) -> str:
        return f"{interval[0]:+.4f} to {interval[1]:+.4f}"

    lines = [
        f"gap: {result['gap']:+.4f} nats a token (the first side less the second)",
        f"95% over {result['documents']:,} documents: {span(result['document_interval'])}",
    ]
    if result["seed_interval"]:
        gaps = ", ".join(f"{gap:+.4f}" for gap in result["gap_by_seed"])
        lines.append(f"95% over seeds: {span(result['seed_interval'])} (by seed: {gaps})")
        side = "over" if abs(result["gap"]) > result["two_deviations"] else "within"
        lines.append(f"the gap is {side} two deviations of a side ({result['two_deviations']:.4f})")
    return [*lines, f"verdict: {result['verdict']}"]


def describe(result: dict[str, Any]) -> str:
    return "\n".join(
        [tabulate(table(result), "firstrow", disable_numparse=True), "", *findings(result)]
    )
