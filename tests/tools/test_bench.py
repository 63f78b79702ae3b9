"""`slotstack bench` gives a table and checks values. Nothing here depends on a timing."""

import json

import pytest
import torch
from helpers import command
from torch.utils.flop_counter import FlopCounterMode

from slotstack.model.architectures.delta import DeltaConfig
from slotstack.model.architectures.transformer import TransformerConfig
from slotstack.model.catalog import build
from slotstack.tools.bench import command as bench
from slotstack.tools.bench.step import gradient_error
from slotstack.trainer import accumulation
from slotstack.trainer.build import make_engine, make_step_loss
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.distributed.ranks import Ranks


@pytest.mark.slow
def test_bench_prints_a_table_and_writes_a_trace(tmp_path):
    shape = "model.width=24", "data.context=16", "train.batch_tokens=64", "model.layers=1"
    options = "--only", "step", "--size", "tiny", "--nproc", 2, "--trace", tmp_path, "--json"
    result = command("bench", *shape, *options, TORCH_COMPILE_DISABLE="1")
    assert result.returncode == 0, result.stderr
    _, _, *timed, traced = json.loads(result.stdout)
    for row in timed[:3]:
        assert row["mfu"] is None and row["kept_mb"] > 0 and row["share_of_ceiling"] > 0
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


def test_a_known_speed_has_a_known_mfu(monkeypatch):
    """At 1.5 GFLOP a token, 220,000 tokens a second are half of what four RTX 4090s can do."""
    host = {"device": "RTX 4090", "is_gpu": True, "auto": "bf16", "ceilings": {"bf16": 110e12}}
    found = host | {"tokens_per_s": 220_000}
    monkeypatch.setattr(bench, "on_ranks", lambda *_: (0, found))
    rows = bench.measure("step", ["delta_236m"], [], 1, 4, None, "", "")
    row = next(row for row in rows if row["name"] == "delta_236m: ddp")
    assert (row["mfu"], row["share_of_ceiling"]) == pytest.approx((0.5, 0.75), rel=0.005)


def test_flops_a_token_are_those_that_torch_counts():
    for config in (DeltaConfig(64, 3, 16), TransformerConfig(64, 3, 16)):
        model = build(config, 320).double()  # attention is then two products that torch can count
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 50, dtype=torch.long)).sum().backward()
        masked_half = 6 * 3 * 64 * 50  # torch counts it, and MFU by convention does not
        assert model.flops_per_token(50) == counter.get_total_flops() / 50 - masked_half


def test_bench_would_notice_a_lost_micro_batch(monkeypatch):
    job = load_job("tiny", ["train.precision=fp32", "train.micro_batch=2"])
    with Ranks() as ranks:
        model = build(job.model, 64).to(ranks.device)
        engine = make_engine(make_step_loss(model, job, ranks), job, ranks)
        assert gradient_error(engine, context=16) < 1e-5
        monkeypatch.setattr(accumulation, "_add", lambda *_: None)
        assert gradient_error(engine, context=16) > 0.2
