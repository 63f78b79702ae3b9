"""`circuits` finds the heads and gate edges on which independent methods agree."""

from collections.abc import Sequence

from ..reporting.tables import Table, head_name
from .gate_sources import sources
from .head_sweep import heads
from .patching import patch
from .subject import TEXT, Inapplicable, Result, Subject

# An effect counts if it is this share of its method's largest, and no smaller than the floor.
_SHARE = 0.1
_FLOOR = 0.05  # nats, or logits
_ANSWERED = 1.0  # the largest loss at which a probe with no pairs is taken to be answered


def _notable(grid: Sequence[Sequence[float]]) -> set[tuple[int, int]]:
    least = max(_FLOOR, _SHARE * max(map(max, grid)))
    return {(k, n) for k, row in enumerate(grid, 1) for n, x in enumerate(row) if x >= least}


def circuits(subject: Subject, known: Result | None = None) -> Result:
    """Find circuits. `known` may hold the results of `heads`, `patch` and `sources`, by name."""
    if not subject.probe_ids:
        raise Inapplicable("`circuits` follows probes, and this model was trained without them")
    known, last = known or {}, len(subject.model.layers)
    ablated = known.get("heads") or heads(subject)
    patched = known.get("patch") or patch(subject)
    has_gates = bool(subject.model.gate_blocks())
    blocks = (known.get("sources") or sources(subject))["blocks"] if has_gates else {}
    found, left_out = {}, {}
    for name, changes in ablated["rise"].items():
        moved = patched["pairs"].get(name)
        if not moved and (name != "self" or ablated["loss"][name] > _ANSWERED):
            left_out[name] = patched["left_out"].get(name)
            continue
        needed = _notable(changes)
        carriers = needed & _notable(moved["total"]) & _notable(moved["direct"]) if moved else set()
        edges: list[Result] = []
        if has_gates:
            # Only the last FFN reaches the logits. It reads the last slot by up, the rest by gate.
            read = {slot for gate, slot in _notable(blocks[name]) if gate == last}
            carriers = {(k, head) for k, head in carriers if k in read or k == last}
            slots = read & ({k for k, _ in carriers} if moved else {0})
            edges = [{"gate": last, "slot": j, "rise": blocks[name][-1][j]} for j in sorted(slots)]
        found[name] = {
            "heads": [
                {"layer": k, "head": head, "ablation": changes[k - 1][head]}
                | {key: moved[key][k - 1][head] for key in ("total", "direct")}
                for k, head in sorted(carriers)
            ],
            "edges": edges,
            "also_needed": [list(head) for head in sorted(needed - carriers)],
        }
    del left_out[TEXT]
    return {"circuits": found, "left_out": left_out, "has_gates": has_gates}


def tables(result: Result) -> list[Table]:
    rows = {
        name: {
            "carriers": " ".join(head_name(h["layer"], h["head"]) for h in found["heads"]) or "-",
            "edges": ", ".join(
                "gate {gate} <- slot {slot} ({rise:+.2f})".format(**edge) for edge in found["edges"]
            )
            or "-",
            "also needed": " ".join(head_name(*head) for head in found["also_needed"]) or "-",
        }
        for name, found in result["circuits"].items()
    }
    methods = "ablation, patching, direct effect and weight zeroing agree"
    if not result["has_gates"]:
        methods = "ablation, patching and direct effect agree (there are no gate blocks to zero)"
    notes = [Table(f"{name} is left out: {why}", {}) for name, why in result["left_out"].items()]
    return [Table(f"Where {methods}", rows), *notes]
