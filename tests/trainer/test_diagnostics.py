import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, checkpoint, metrics, open_corpus, train
from scipy import stats

from slotstack.data.order.held_out import hold_out
from slotstack.model.statistics import value_overlaps
from slotstack.trainer.monitoring.dumps import read_dumps
from slotstack.trainer.run.folder import RunFolder

SETTINGS = ["model.layers=3", "checkpoint.every_steps=1", "checkpoint.keep=30"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    train(run := tmp_path_factory.mktemp("run"), corpus, *SETTINGS, "diagnostics.every_steps=5")
    return run


@pytest.fixture(scope="module")
def dump(run):
    return json.loads((run / "diagnostics/step_00000020.json").read_text())


@pytest.fixture(scope="module")
def batch(corpus):
    text = hold_out(open_corpus(corpus, validation_tokens=640)).text
    return [torch.from_numpy(rows[:8]).long() for rows in (text.inputs, text.targets)]


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]).mT, batch[1])


def test_norm_share_and_causal_are_the_naive_figures(run, dump, batch):
    model = checkpoint(run).model().double()
    _, slots = model.run(batch[0], keep_slots=True)
    for k, layer in enumerate(model.layers):
        lengths, rises = [], []
        for j in range(k + 1):
            block = slice(32 * j, 32 * (j + 1))
            vectors = (slots[j] * layer.gate_gain[block]).flatten(0, 1)
            lengths.append(sum((layer.gate[:, block] @ each).norm().item() for each in vectors))
            cut = copy.deepcopy(model)
            cut.layers[k].gate.data[:, block] = 0
            rises.append((loss_of(cut, batch) - loss_of(model, batch)).item())
        assert dump["norm_share"][k] == pytest.approx([n / sum(lengths) for n in lengths], abs=1e-5)
        assert dump["causal"][k] == pytest.approx(rises, abs=1e-5)
    ranks = [stats.rankdata(dump[key][1] + dump[key][2]) for key in ("norm_share", "causal")]
    assert dump["rank_correlation"] == pytest.approx(stats.pearsonr(*ranks).statistic)


def test_the_other_figures_are_the_naive_ones(run, dump, batch):
    model, before = checkpoint(run).model(), checkpoint(run, 19).model()
    logits, slots = model.run(batch[0], keep_slots=True)
    assert dump["slot_rms"] == pytest.approx([s.square().mean().sqrt().item() for s in slots], 1e-4)
    assert dump["head_rms"][1][1] == pytest.approx(
        slots[2][..., 16:].square().mean().sqrt().item(), 1e-4
    )
    (gradient,) = torch.autograd.grad(
        F.cross_entropy(logits.mT, batch[1], reduction="sum"), slots[0]
    )
    assert dump["slot_gradient_rms"][0] == pytest.approx(gradient.norm().item() / 256**0.5, 1e-4)
    moved = {n: (p - before.get_parameter(n)).norm().item() for n, p in model.named_parameters()}
    assert dump["update_norms"] == pytest.approx(moved, 1e-4)
    row = metrics(run)[-1]
    assert torch.tensor([*dump["gradient_norms"].values()]).norm() == pytest.approx(
        row["grad_norm"], 1e-4
    )
    by_block = torch.tensor(dump["gate_block_gradient_norms"][2])
    assert by_block.norm() == pytest.approx(dump["gradient_norms"]["layers.2.gate"], 1e-4)
    assert dump["probes"]["prev"]["margin"] == row["probe/prev/margin"]


def test_value_overlap_runs_from_orthogonal_through_random_to_equal(run, dump):
    model = checkpoint(run, 1).model()
    model.layers[0].v.data = torch.eye(32)
    model.layers[1].v.data[16:] = torch.randn(16, 16) @ model.layers[1].v.data[:16]
    assert value_overlaps(model)[:2] == pytest.approx([0, 1], abs=1e-4)
    assert value_overlaps(model)[2] == pytest.approx(dump["random_value_overlap"], abs=0.06)


def test_diagnostics_change_no_bit_of_training(run, corpus, tmp_path):
    train(tmp_path, corpus, *SETTINGS, "diagnostics.every_steps=0", "diagnostics.spike_dumps=0")
    assert not (tmp_path / "diagnostics").exists()
    assert_same_run(tmp_path, run)


def test_the_baseline_logs_what_applies_to_it(corpus, tmp_path):
    train(tmp_path, corpus, "model.kind=transformer", "diagnostics.every_steps=10")
    dumps = read_dumps(RunFolder(str(tmp_path)), "diagnostics")
    assert [dump["step"] for dump in dumps] == [10, 20]
    assert {"head_rms", "value_overlap", "update_norms", "probes"} <= dumps[0].keys()
    assert not {"norm_share", "causal"} & dumps[0].keys()
