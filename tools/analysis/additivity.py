"""`additive` asks whether an additive stream could do what the gates do.

A layer that reads a sum reads every source through one matrix, times a number for each source.
That is a gate of rank 1 along its blocks. Each control removes as much energy from each gate.
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...model.hooks import replaced
from ...model.trace import Trace
from ..reporting.tables import Table
from .subject import TEXT, Result, Subject

_RANDOM_DRAWS = 3


def block_rank_1(gate: Tensor) -> Tensor:
    blocks = gate.unflatten(1, (-1, len(gate))).double()  # (width, slots, width)
    mix = torch.linalg.eigh(torch.einsum("ajb,akb->jk", blocks, blocks)).eigenvectors[:, -1]
    return torch.einsum("ajb,j,k->akb", blocks, mix, mix).flatten(1).to(gate.dtype)


def _removing(gate: Tensor, directions: Tensor) -> Tensor:
    """Remove these orthonormal input directions in turn, until as much is gone as rank 1 loses."""
    wanted = (gate - block_rank_1(gate)).double().square().sum()
    along = gate @ directions
    energies = along.double().square().sum(0)
    remaining = wanted - (energies.cumsum(0) - energies)
    amounts = (remaining / energies).nan_to_num().clamp(0, 1).sqrt()
    return gate - (along * amounts.to(gate.dtype)) @ directions.T


def random_subspace(gate: Tensor, seed: int = 0) -> Tensor:
    size, generator = gate.shape[1], torch.Generator().manual_seed(seed)
    return _removing(gate, torch.linalg.qr(torch.randn(size, size, generator=generator).to(gate)).Q)


def smallest_singular_values(gate: Tensor) -> Tensor:
    return _removing(gate, torch.linalg.svd(gate, full_matrices=False).Vh.flip(0).T)


def permuted(gate: Tensor) -> Tensor:
    """Make each block read the next slot, and the last read the first."""
    return gate.roll(len(gate), dims=1)


@torch.no_grad()
def additive(subject: Subject) -> Result:
    subject.require_gates("additive")
    model = subject.model
    names = [f"layers.{i}.gate" for i in range(len(model.layers))]
    gains = {name: model.get_parameter(f"{name}_gain") for name in names}
    gates = {name: model.get_parameter(name) * gains[name] for name in names}
    no_gains = {f"{name}_gain": torch.ones_like(gain) for name, gain in gains.items()}
    energy = sum(gate.double().square().sum().item() for gate in gates.values())

    def measured(label: str, alter: Callable[[Tensor], Tensor]) -> dict[str, float]:
        altered = {name: alter(gate) for name, gate in gates.items()}
        moved = sum((altered[n] - gates[n]).double().square().sum().item() for n in names)

        def change(trace: Trace) -> Tensor:
            with replaced(model, altered | no_gains):
                return trace.rerun(1)

        return {
            "rise": subject.sweep([change], label).loss_changes[TEXT][0],
            "energy": moved / energy,
        }

    draws = [measured("random", partial(random_subspace, seed=n)) for n in range(_RANDOM_DRAWS)]
    return {
        "block_rank_1": measured("rank 1", block_rank_1),
        "random_subspace": {key: statistics.fmean(d[key] for d in draws) for key in draws[0]}
        | {"deviation": statistics.stdev(draw["rise"] for draw in draws)},
        "smallest_singular_values": measured("truncated", smallest_singular_values),
        "blocks_permuted": measured("permuted", permuted),
    }


def tables(result: Result) -> list[Table]:
    labels = {"rise": "rise in text loss", "energy": "energy changed", "deviation": "deviation"}
    rows = {
        name.replace("_", " "): {labels[key]: value for key, value in figures.items()}
        for name, figures in result.items()
    }
    return [Table("Every gate altered at once", rows, picture="bars")]
