"""`heads` measures what is lost when each head is zeroed."""

from functools import partial

from ...model.statistics import value_overlaps
from ...model.trace import Trace
from ..reporting.tables import Table, by_head, layer_map
from . import estimates
from .subject import TEXT, Result, Subject


def heads(subject: Subject) -> Result:
    changes = [partial(Trace.edited, edits=[(*head, None)]) for head in subject.heads]
    effects, config = subject.sweep(changes, "heads"), subject.model.config
    return {
        "loss": effects.clean,
        "positions": effects.counts,
        "rise": {name: subject.by_layer(each) for name, each in effects.loss_changes.items()},
        "value_overlap": value_overlaps(subject.model),
        "random_value_overlap": config.head_dim / config.width,
        "summary": {
            f"{name}: heads with 90% of the ablation effect": estimates.heads_holding_most(
                effects.by_sequence(name)
            )
            for name in effects.loss_changes
        },
    }


def tables(result: Result) -> list[Table]:
    probes = {name: grid for name, grid in result["rise"].items() if name != TEXT}
    overlaps = {f"L{k}": value for k, value in enumerate(result["value_overlap"], start=1)}
    chance = result["random_value_overlap"]
    return [
        Table("Loss before any change", {"nats": result["loss"], "positions": result["positions"]}),
        layer_map("Rise in text loss when a head is zeroed", result["rise"][TEXT]),
        *(
            [Table("Rise in probe loss when a head is zeroed", by_head(probes), picture="map")]
            if probes
            else []
        ),
        Table(f"Overlap of the heads' value subspaces (chance: {chance:.3f})", {"mean": overlaps}),
    ]
