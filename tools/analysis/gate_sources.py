"""`sources`: which slots each gate depends on."""

from functools import partial
from itertools import islice

from torch import Tensor

from ...model.statistics import without
from ...model.trace import Trace
from ..reporting.tables import Table, layer_map
from .subject import TEXT, Result, Subject


def sources(subject: Subject) -> Result:
    model = subject.slotstack("sources")
    layers = range(1, len(model.layers) + 1)

    def zeroed(k: int, columns: slice, trace: Trace) -> Tensor:
        return trace.with_weights(without(trace.weights, f"{k}.gate", columns), k)

    # Gate and up are multiplied, so zeroing either is the same. Each is held at its mean instead.
    def held(k: int, pathway: str, trace: Trace) -> Tensor:
        slots = trace.slots[: k + 1]
        means = [slot.mean((0, 1)).expand_as(slot) for slot in slots]
        read = [*means[:k], slots[k]] if pathway == "gate" else [*slots[:k], means[k]]
        return trace.with_stream(k, model.stream_from(trace.weights, slots[0], read))

    blocks = [partial(zeroed, k, columns) for k, _, columns in model.gate_blocks()]
    rows = [partial(zeroed, k, slice(None)) for k in layers]
    pathways = [partial(held, k, pathway) for pathway in ("gate", "up") for k in layers]
    effects = subject.sweep([*blocks, *rows, *pathways], "sources")
    result: Result = {"loss": effects.clean, "blocks": {}, "rows": {}, "gate": {}, "up": {}}
    for name, rises in effects.rises.items():
        remaining = iter(rises)
        result["blocks"][name] = [list(islice(remaining, k)) for k in layers]
        for key in ("rows", "gate", "up"):
            result[key][name] = list(islice(remaining, len(layers)))
    return result


def tables(result: Result) -> list[Table]:
    title = "Rise in {} loss when a gate's block is zeroed".format
    whole = {
        f"L{k + 1}": {
            "sum of its blocks": sum(blocks),
            "blocks zeroed together": result["rows"][TEXT][k],
            "gate held at its mean": result["gate"][TEXT][k],
            "up held at its mean": result["up"][TEXT][k],
        }
        for k, blocks in enumerate(result["blocks"][TEXT])
    }
    return [
        *(layer_map(title(name), grid, "slot ") for name, grid in result["blocks"].items()),
        Table("Rise in text loss by whole pathway", whole, picture="lines"),
    ]
