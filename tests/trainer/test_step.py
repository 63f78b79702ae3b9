"""What makes training fast leaves its results alone. Nothing here is timed."""

import json

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_run, column, command, train
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from slotstack.model import DeltaConfig, TransformerConfig, build
from slotstack.model.catalog import build_on_meta
from slotstack.tools.bench.step import gradient_error
from slotstack.trainer import accumulation, memory
from slotstack.trainer.build import make_engine, make_step_loss
from slotstack.trainer.config.job import OptimizerSettings
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.distributed.ranks import Ranks
from slotstack.trainer.errors import JobError
from slotstack.trainer.optim.muon import Muon, assign_to_ranks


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
    matrices = build_on_meta(DeltaConfig(), 64).matrices()
    shares = assign_to_ranks(matrices, ranks)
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


def test_bench_prints_a_table_and_writes_a_trace(tmp_path):
    shape = "model.width=24", "data.context=16", "train.batch_tokens=64", "model.layers=1"
    options = "--only", "step", "--size", "tiny", "--nproc", 2, "--trace", tmp_path, "--json"
    result = command("bench", *shape, *options, TORCH_COMPILE_DISABLE="1")
    assert result.returncode == 0, result.stderr
    ceiling, _, *timed, traced = json.loads(result.stdout)
    flops = build_on_meta(load_job("tiny", shape).model, 320).flops_per_token(16)
    for row in timed[:3]:
        assert row["share_of_ceiling"] == pytest.approx(
            row["tokens_per_s"] / row["ranks"] * flops / ceiling["flops"]
        )
        assert row["mfu"] is None and row["kept_mb"] > 0
    assert 0 < traced["matrix_share"] < 1
    table = (line for line in result.stderr.splitlines() if line.startswith("|"))
    head, rule, *lines = ([cell.strip() for cell in line.split("|")] for line in table)
    rows = {line[1]: dict(zip(head, line, strict=True)) for line in lines}
    assert set("".join(rule)) == {"-", ":"}
    paths = "ddp", "deepspeed", "plain eager", "plain compiled", "trace"
    assert list(rows)[1:] == ["link", *(f"tiny: {path}" for path in paths)]
    assert [rows[f"tiny: {path}"]["Ranks"] for path in paths] == ["2", "2", "1", "1", "2"]
    assert "gradient error" in rows["tiny: deepspeed"]["Notes"]
    assert json.loads((tmp_path / "tiny.json").read_text())["traceEvents"]


def test_bench_would_notice_a_lost_micro_batch(monkeypatch):
    job, ranks = load_job("tiny", ["train.precision=fp32", "train.micro_batch=2"]), Ranks()
    try:
        model = build(job.model, 64).to(ranks.device)
        engine = make_engine(make_step_loss(model, job, ranks), job, ranks)
        assert gradient_error(engine, context=16) < 1e-5
        monkeypatch.setattr(accumulation, "_add", lambda *_: None)
        assert gradient_error(engine, context=16) > 0.2
    finally:
        ranks.close()
