"""What makes training fast leaves its results alone. Nothing here is timed."""

import pytest
import torch
from helpers import assert_same_run, column, train
from torch._dynamo.utils import counters

from slotstack.model import DeltaConfig, TransformerConfig, build
from slotstack.trainer import memory
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.errors import JobError


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.name=muon", "engine.name=ddp"),
        ("optimizer.name=lion", "optimizer.name should be one of 'adamw', 'muon'"),
        ("train.precision=fp8", "'bf16' or 'fp32'"),
    ],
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


@pytest.mark.slow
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
