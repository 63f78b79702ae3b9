"""What makes training fast leaves its results alone. Nothing here is timed."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_run, column, invoke, train
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from slotstack.model import DeltaConfig, TransformerConfig, build
from slotstack.model.catalog import outline
from slotstack.tools import bench_step
from slotstack.trainer import memory
from slotstack.trainer.errors import JobError
from slotstack.trainer.job_file import load_job
from slotstack.trainer.muon import Muon, shared_out
from slotstack.trainer.ranks import Ranks
from slotstack.trainer.settings import OptimizerSettings


def test_muon_is_torchs_own_with_clipping():
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(16, 16), (16, 16), (16, 48), (48, 16)]]
    start, theirs = ([each.clone() for each in ours] for _ in range(2))
    reference = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    ranks = Ranks()
    try:
        muon = Muon(ours, OptimizerSettings(muon_lr_scale=2), torch.float32, ranks)
        for excess in (1, 5, 1, 2):
            for a, b in zip(ours, theirs, strict=True):
                a.grad = torch.randn_like(a)
                b.grad = a.grad / excess
            muon.step(0.01, excess)
            reference.step()
    finally:
        dist.destroy_process_group()
    for a, b, before in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - before).norm()  # torch orthogonalises in bf16


@given(ranks=st.integers(1, 8))
def test_muons_work_is_shared_out_evenly(ranks):
    matrices = outline(DeltaConfig(), 64).matrices()
    shares = shared_out(matrices, ranks)
    assert sorted(id(each) for share in shares for each in share) == sorted(map(id, matrices))
    work = [sum(2 * each.shape[1] + each.shape[0] for each in share) for share in shares]
    assert max(work) < 1.1 * min(work)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("optimizer.name=muon", "engine.name=ddp"), ("train.precision=fp8", "'bf16' or 'fp32'")],
)
def test_what_cannot_run_rightly_is_refused(setting, message):
    with pytest.raises(JobError, match=message):
        load_job("delta_236m", [setting])


@pytest.mark.parametrize("kind", ["slotstack", "transformer"])
def test_recomputing_changes_no_bit(corpus, tmp_path, kind):
    for name, recompute in (("kept", "false"), ("recomputed", "true")):
        settings = f"model.kind={kind}", f"train.recompute={recompute}", "train.steps=5"
        train(tmp_path / name, corpus, *settings)
    assert_same_run(tmp_path / "recomputed", tmp_path / "kept")


@pytest.mark.parametrize("config", [DeltaConfig(64, 10, 16), TransformerConfig(64, 10, 16)])
def test_recomputing_halves_the_activations(config):
    kept, recomputed = (
        memory.sequence_bytes(build(config, 64), torch.bfloat16, 64, recompute)
        for recompute in (False, True)
    )
    assert recomputed < 0.5 * kept


def test_nothing_compiles_after_the_first_validation(corpus, tmp_path):
    """Each step ends on a short pass. A graph break would raise, as regions are whole graphs."""
    torch.compiler.reset()
    counters.clear()
    settings = "train.compile=true", "diagnostics.every_steps=6"
    train(tmp_path, corpus, *settings, "run.stop_at_step=5")
    assert counters["stats"]["unique_graphs"] >= 6
    assert not counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        rows = train(tmp_path, corpus, *settings)
    assert len(column(rows, "val_loss")) == 4
    assert len(list(tmp_path.glob("diagnostics/*"))) == 3


def test_the_bench_gives_every_row_and_a_trace(tmp_path, monkeypatch):
    def here(work, *arguments):
        with mock.patch("torch.compile", lambda function, **_: function):
            return work(*arguments), 10**9

    monkeypatch.setattr(bench_step, "in_own_process", here)
    monkeypatch.setattr(bench_step, "_MOST_STEPS", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shape = "model.width=24", "data.context=16", "train.batch_tokens=32", "optimizer.name=muon"
    options = "--only", "step", "--size", "tiny", "--trace", tmp_path, "--json"
    ceiling, ours, plain, _, traced = json.loads(invoke("bench", *shape, *options))
    flops = outline(load_job("tiny", shape).model, 320).flops_per_token(16)
    for row in (ours, plain):
        assert row["share_of_ceiling"] == pytest.approx(
            row["tokens_per_s"] * flops / ceiling["flops"]
        )
        assert row["mfu"] is None and row["kept_mb"] > 0
    assert 0 < traced["matrix_share"] < 1
    assert json.loads((tmp_path / "tiny.json").read_text())["traceEvents"]
