"""`sources` finds which slots each gate depends on."""

from functools import partial
from itertools import islice

from torch import Tensor

from ...model.hooks import ablated
from ...model.trace import Trace
from ..reporting.tables import Table, layer_map
from .subject import TEXT, Result, Subject


def sources(subject: Subject) -> Result:
    subject.require_gates("sources")
    model = subject.model
    layers = range(1, len(model.layers) + 1)

    def zeroed(k: int, columns: slice, trace: Trace) -> Tensor:
        with ablated(model, f"layers.{k - 1}.gate", columns):
            return trace.rerun(k)

    # Gate and up are multiplied, so zeroing either is the same. Each is held at its mean instead.
    def held(k: int, pathway: str, trace: Trace) -> Tensor:
        name = f"layers.{k - 1}.hook_{pathway}"
        with model.caching([name]) as seen:
            model.layers[k - 1].mix(trace.states[k], trace.slots[k])
        with model.hooks({name: seen[name].mean((0, 1)).expand_as}):
            return trace.rerun(k)

    blocks = [partial(zeroed, k, columns) for k, _, columns in model.gate_blocks()]
    rows = [partial(zeroed, k, slice(None)) for k in layers]
    pathways = [partial(held, k, pathway) for pathway in ("gate", "up") for k in layers]
    effects = subject.sweep([*blocks, *rows, *pathways], "sources")
    result: Result = {"loss": effects.clean, "blocks": {}, "rows": {}, "gate": {}, "up": {}}
    for name, changes in effects.loss_changes.items():
        remaining = iter(changes)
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
