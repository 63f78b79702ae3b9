"""`patch` runs one side of a minimal pair with some heads' outputs from the other."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ...model.trace import Trace
from ...trainer.errors import JobError
from ..reporting.tables import Table, by_head, head_name, layer_map
from . import estimates
from .pairs import Pairs, for_probe, from_prompts
from .subject import Result, Subject

Head = tuple[int, int]

_FEWEST_PAIRS = 16
_CANDIDATES = 16  # the heads that greedy patching chooses among
_SHOWN = 8
_ROUNDS_TO_ZERO = 0.0005


@torch.no_grad()
def patch(subject: Subject, prompts: tuple[str, str] | None = None) -> Result:
    """Patch heads on pairs made for each probe, or on an old and a new prompt."""
    if prompts:
        return _on_prompts(subject, from_prompts(subject, *prompts))
    results: Result = {}
    left_out = {} if subject.probe_ids else {"every probe": "the model was trained without them"}
    for name in subject.probe_ids:
        if not (pairs := for_probe(subject, name)):
            left_out[name] = "it has no minimal pair in this text and context"
            continue
        is_right = (_predictions(subject, pairs.inputs) == pairs.answers).all(0)
        if (count := int(is_right.sum())) < _FEWEST_PAIRS:
            left_out[name] = f"only {count} of {len(is_right)} pairs are answered rightly"
        else:
            results[name] = _examine(subject, pairs.chosen(is_right), name)
    return _gathered(results, left_out)


def _on_prompts(subject: Subject, inputs: Tensor) -> Result:
    answers = _predictions(subject, inputs)
    old, new = (subject.tokenizer.decode(each.tolist()) for each in answers)
    if answers[0] == answers[1]:
        raise JobError(
            f"the model continues both prompts with {old!r}, so there is nothing to move"
        )
    found = _examine(subject, Pairs(inputs, answers), "prompts") | {"answers": [old, new]}
    return _gathered({"prompts": found}, {})


def _gathered(results: Result, left_out: dict[str, str]) -> Result:
    summary = {
        f"{name}: {figure}": estimate
        for name, result in results.items()
        for figure, estimate in result.pop("summary").items()
    }
    return {"pairs": results, "left_out": left_out, "summary": summary}


def _trace(subject: Subject, idx: Tensor) -> Trace:
    is_last = torch.zeros_like(idx, dtype=torch.bool)
    is_last[:, -1] = True
    return Trace(subject.model, idx, is_last)


def _predictions(subject: Subject, inputs: Tensor) -> Tensor:
    features = [
        _trace(subject, idx).edited() for (idx,) in subject.micro_batches(inputs.flatten(0, 1))
    ]
    return subject.model.unembed(torch.cat(features)).argmax(-1).view(2, -1)


def _patched(
    subject: Subject, pairs: Pairs, trials: Sequence[tuple[Sequence[Head], bool]], label: str
) -> tuple[Tensor, Tensor]:
    """Return each (heads, direct) trial's lead of the new answer over the old, and its answer.

    Both are (trials, pairs).
    """
    leads, said = [], []
    micro_batches = list(subject.micro_batches(*pairs.inputs, pairs.answers.T))
    with tqdm(desc=label, total=len(micro_batches) * len(trials), disable=None, leave=False) as bar:
        for old, new, answers in micro_batches:
            trace, source_run = _trace(subject, old), _trace(subject, new)
            for heads, direct in trials:
                features = trace.edited([(*head, source_run.head(*head)) for head in heads], direct)
                logits = subject.model.unembed(features)
                leads.append(logits.gather(1, answers).double().diff()[:, 0])
                said.append(logits.argmax(-1))
                bar.update()

    def by_trial(parts: list[Tensor]) -> Tensor:
        return torch.stack([torch.cat(parts[n :: len(trials)]) for n in range(len(trials))])

    return by_trial(leads), by_trial(said)


def _examine(subject: Subject, pairs: Pairs, label: str) -> Result:
    singles = [([head], direct) for direct in (False, True) for head in subject.heads]
    leads, said = _patched(subject, pairs, [([], False), *singles], label)
    total, direct = (leads[1:] - leads[0]).chunk(2)  # (heads, pairs)
    is_exact = (total == 0).all(1)
    strongest = total.mean(1).argsort(descending=True, stable=True)[:_CANDIDATES]
    order, answers = _greedy(subject, pairs, [subject.heads[n] for n in strongest], said[0], label)
    is_old, is_new = answers == pairs.answers[0], answers == pairs.answers[1]  # (steps, pairs)
    is_other = ~(is_old | is_new)
    shares = torch.stack([is_new, is_old, is_other], dim=1).double().mean(-1).tolist()
    return {
        "count": total.shape[1],
        "total": subject.by_layer(total.mean(1).tolist()),
        "direct": subject.by_layer(direct.mean(1).tolist()),
        "indirect": subject.by_layer((total - direct).mean(1).tolist()),
        "exact_zeros": int(is_exact.sum()),
        "rounded_zeros": int((~is_exact & (total.mean(1).abs() < _ROUNDS_TO_ZERO)).sum()),
        "greedy": [
            {"head": head and list(head), "new": new, "old": old, "other": other}
            for head, (new, old, other) in zip([None, *order], shares, strict=True)
        ],
        "summary": {
            "heads with 90% of the patching effect": estimates.heads_holding_most(total.T),
            # A pair that is never rewritten counts as one head more than were tried.
            "heads that rewrite an answer": estimates.mean((~is_new).cumprod(0).sum(0)),
            "share that ever says something else": estimates.share(is_other.any(0)),
        },
    }


def _greedy(
    subject: Subject, pairs: Pairs, candidates: list[Head], unpatched: Tensor, label: str
) -> tuple[list[Head], Tensor]:
    """Add the head that helps most until every answer is new. Also, what is said at each step."""
    order: list[Head] = []
    answers = [unpatched]
    while candidates and not torch.equal(answers[-1], pairs.answers[1]):
        trials = [([*order, head], False) for head in candidates]
        leads, said = _patched(subject, pairs, trials, f"{label}, {len(order) + 1} heads")
        best = int(leads.mean(1).argmax())
        order.append(candidates.pop(best))
        answers.append(said[best])
    return order, torch.stack(answers)


def tables(result: Result) -> list[Table]:
    shown = []
    for name, found in result["pairs"].items():
        what = (
            "{!r} to {!r}".format(*found["answers"])
            if "answers" in found
            else f"{found['count']} pairs"
        )
        effects = by_head({key: found[key] for key in ("total", "direct", "indirect")})
        largest = sorted(effects, key=lambda head: -abs(effects[head]["total"]))[:_SHOWN]
        zeros = "{exact_zeros} are exactly zero, and {rounded_zeros} more round to it".format(
            **found
        )
        steps = {
            f"+ {head_name(*step['head'])}" if step["head"] else "none": {
                "new answer": step["new"],
                "old answer": step["old"],
                "something else": step["other"],
            }
            for step in found["greedy"]
        }
        shown += [
            layer_map(f"{name} ({what}): logits moved by patching a head", found["total"]),
            Table(
                f"{name}: the largest effects; {zeros}", {head: effects[head] for head in largest}
            ),
            Table(f"{name}: heads patched together", steps, ".0%", "lines"),
        ]
    return shown + [
        Table(f"{name} is left out: {why}", {}) for name, why in result["left_out"].items()
    ]
