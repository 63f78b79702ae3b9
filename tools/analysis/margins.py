"""`margin` measures how surely probes are answered, in float64, where a loss of 1e-9 shows."""

import torch
from tqdm import trange

from ...model.scoring import losses_and_margins
from ...model.trace import Trace
from ..reporting.tables import Table
from . import estimates
from .subject import Inapplicable, Result, Subject

_DRAWS = 8  # of the probes' places in the same text
_QUANTILES = {"least": 0, "1%": 0.01, "10%": 0.1, "median": 0.5}


@torch.no_grad()
def margin(subject: Subject) -> Result:
    if not subject.probe_ids:
        raise Inapplicable("`margin` scores probes, and this model was trained without them")
    model, parts = subject.model, []
    for draw in trange(_DRAWS, desc="margin", disable=None, leave=False):
        for idx, targets in subject.micro_batches(*subject.probed(draw)):
            if (read := idx >= subject.tokenizer.text_vocab_size).any():
                logits = model.unembed(Trace(model, idx, read).edited()).double()
                scores = losses_and_margins(logits, targets[read])
                parts.append(torch.stack([*scores, idx[read], targets[read]]).cpu())
    losses, margins, asked, answers = torch.cat(parts, dim=1) if parts else torch.zeros(4, 0)
    frequencies = torch.from_numpy(subject.text.astype(int)).bincount(minlength=model.vocab_size)
    probes, summary = {}, {}
    for name, token in subject.probe_ids.items():
        if not (these := asked == token).any():
            continue
        is_wrong = margins[these] <= 0
        by_rarity = frequencies[answers[these].long()].argsort(stable=True)
        summary[f"{name}: error rate"] = estimates.share(is_wrong)
        probes[name] = {
            "count": len(is_wrong),
            "loss": losses[these].mean().item(),
            "margins": {key: margins[these].quantile(q).item() for key, q in _QUANTILES.items()},
            "error_rate": is_wrong.double().mean().item(),
            "rare_error_rate": is_wrong[by_rarity[: -(-len(is_wrong) // 10)]]
            .double()
            .mean()
            .item(),
        }
    return {"probes": probes, "summary": summary}


def tables(result: Result) -> list[Table]:
    labels = {
        "count": "asked",
        "loss": "loss",
        "error_rate": "errors",
        "rare_error_rate": "errors on the rarest tenth of answers",
    }
    probes = result["probes"].items()
    rows = {name: {label: found[key] for key, label in labels.items()} for name, found in probes}
    margins = {name: found["margins"] for name, found in probes}
    return [
        Table("Probes in float64", rows, ".3g"),
        Table("The answer's logit less the best other", margins, ".2f", "bars"),
    ]
