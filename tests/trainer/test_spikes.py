"""Spikes and non-finite steps, and what replay, wandb and the report make of them."""

import json
import math
import os
import random
import shutil
import socket
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import (
    checkpoint,
    column,
    command,
    contents,
    invoke,
    metrics,
    open_corpus,
    sentences,
    small,
    started,
    torchrun,
    train,
    train_here,
    wait_until,
    wandb_records,
    write_jsonl,
)
from playwright.sync_api import sync_playwright

from slotstack.data.order.held_out import hold_out
from slotstack.data.order.stream import Order, training_batches
from slotstack.trainer.distributed.engine import Gradient
from slotstack.trainer.monitoring.dumps import read_dumps
from slotstack.trainer.monitoring.spikes import SpikeDetector
from slotstack.trainer.run.folder import RunFolder

SABOTAGED = Path(__file__).with_name("sabotaged.py")
SCRIPT = "</pre><script>document.title='run'</script>"
PLANTED = 700  # this document's number
SETTINGS = ["data.context=128", "train.batch_tokens=512", "data.probe_rate=0", "train.steps=150"]
SETTINGS += ["data.version=1"]  # in whose order the planted batch is a spike of the gradient


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A corpus with one strange document, and a seed that puts it late and on rank 1 alone."""
    texts = sentences(1500)
    texts[PLANTED] = SCRIPT + "Z" * 75
    source = write_jsonl(tmp_path_factory.mktemp("planted") / "<i>corpus.jsonl", texts)
    corpus = open_corpus(source, context=128, validation_tokens=640, probe_rate=0, version=1)
    validation = hold_out(corpus)
    for seed in range(5000):
        for batch in islice(training_batches(corpus, validation, Order(seed, 4)), 60, 140):
            for row in (1, 3):
                if texts[PLANTED] in corpus.tokenizer.decode(batch.inputs[row]):
                    return source, seed, batch.step, row
    raise AssertionError


@pytest.fixture(scope="module")
def run(tmp_path_factory, planted):
    source, seed, *_ = planted
    run = tmp_path_factory.mktemp("run") / "$a$ <b>"
    more = ["engine.name=deepspeed", "wandb.mode=offline", "diagnostics.every_steps=50"]
    torchrun(small(run, source, *SETTINGS, f"run.seed={seed}", *more), ranks=2)
    return run


@pytest.mark.slow
def test_a_spike_on_one_rank_is_caught_and_dumped(run, planted):
    *_, step, row = planted
    assert [each["step"] for each in metrics(run) if each.get("spike")] == [step]
    (dump,) = read_dumps(RunFolder(str(run)), "spikes")
    assert dump["grad_norm"] == metrics(run)[step - 1]["grad_norm"] > 1
    assert math.hypot(*dump["gradient_norms"].values()) == pytest.approx(dump["grad_norm"], 1e-4)
    assert sum(dump["sequence_losses"]) / 4 == pytest.approx(dump["loss"], 1e-5)
    worst = dump["worst_sequences"][0]
    assert (worst["row"], SCRIPT in worst["text"]) == (row, True)
    assert {"file": "<i>corpus.jsonl", "piece": 0, "document": PLANTED} in worst["documents"]
    assert (step - 1) // 5 * 5 in RunFolder(str(run)).checkpoints.steps()  # kept for replay


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_replay_finds_the_planted_sequence(run, planted, ranks):
    *_, step, row = planted
    before = contents(run)
    result = command("replay", run, "--step", step, "--nproc", ranks, "--json")
    assert result.returncode == 0, result.stderr
    replayed = json.loads(result.stdout)
    assert replayed["grad_norm"] == pytest.approx(replayed["recorded_grad_norm"], 1e-4)
    assert replayed["is_the_recorded_batch"]
    assert sum(replayed["sequence_shares"]) == pytest.approx(1, 1e-3)
    assert (replayed["sequences"][0]["row"], replayed["sequences"][0]["share"] > 0.7) == (row, True)
    assert contents(run) == before


@pytest.mark.slow
def test_replay_can_start_from_nothing_and_refuses_a_step_to_come(run):
    result = command("replay", run, "--step", 3)
    assert f"from step 0: gradient norm {metrics(run)[2]['grad_norm']:.4g} " in result.stdout
    result = command("replay", run, "--step", 999)
    assert (result.returncode, result.stderr.count("\n"), "up to 150" in result.stderr) == (
        2,
        1,
        True,
    )


@pytest.mark.slow
def test_a_branch_skips_the_batch(run, planted, tmp_path):
    step = planted[2]
    invoke(
        "branch", run, "--to", tmp_path, "--skip", step, "engine.name=ddp", "wandb.mode=disabled"
    )
    train_here(tmp_path, ["checkpoint.every_steps=1", f"run.stop_at_step={step}"])
    torch.testing.assert_close(
        checkpoint(tmp_path, step).tensors, checkpoint(tmp_path, step - 1).tensors, rtol=0, atol=0
    )
    train_here(tmp_path)
    rows = metrics(tmp_path)
    assert rows[step - 1]["skipped"] and not column(rows, "spike")
    assert column(rows, "batch_hash") == column(metrics(run), "batch_hash")


@pytest.mark.slow
def test_wandb_gets_heat_maps_the_spike_table_and_an_alert(run, planted):
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert [r.alert.title for r in records if r.HasField("alert")] == ["Gradient spike"]
    assert "tiny" in {record.run.run_group for record in records}
    assert len(list(file.parent.glob("files/media/images/diagnostics/*.png"))) == 3
    (table,) = file.parent.glob("files/media/table/*.json")
    assert json.loads(table.read_text())["data"][0][0] == planted[2]


@pytest.mark.slow
def test_a_wandb_that_never_answers_does_not_stall_training(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        arguments = small(tmp_path, corpus, "wandb.mode=auto", "train.steps=200")
        with started(arguments, WANDB_API_KEY="k" * 40, **server) as process:
            silent.settimeout(120)
            connection, _ = silent.accept()
            wait_until(
                lambda: b'"done"' in (RunFolder(str(tmp_path)).read("status.json") or b""), process
            )
            connection.close()
    assert len(metrics(tmp_path)) == 200
    assert not any(b"k" * 40 in content for content in contents(tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(corpus, tmp_path, engine):
    settings = [f"engine.name={engine}", "checkpoint.every_steps=1", "checkpoint.keep=9"]
    nan_steps = {"NAN_STEPS": "3 8 9 10 11 12"}
    with started(small(tmp_path, corpus, *settings), 2, job=SABOTAGED, **nan_steps) as process:
        output = process.communicate()[0]
    assert "not finite 5 steps in a row" in output and process.returncode != 0
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows if row.get("skipped")] == [3, 8, 9, 10, 11, 12]
    assert (len(rows), rows[2]["grad_norm"]) == (12, None)
    assert RunFolder(str(tmp_path)).checkpoints.steps() == list(range(1, 9))
    exactly = {"rtol": 0, "atol": 0}
    for step in (3, 8):
        torch.testing.assert_close(
            checkpoint(tmp_path, step).tensors, checkpoint(tmp_path, step - 1).tensors, **exactly
        )
    skipping = train(tmp_path / "skipping", corpus, "train.skip_steps=3", "run.stop_at_step=7")
    assert column(rows[3:7], "loss") == pytest.approx(column(skipping[3:], "loss"), abs=1e-4)


def test_the_watch_is_robust_bounded_and_the_same_after_a_resume():
    draw = random.Random(0)
    norms = [math.exp(draw.gauss(-step / 1000, 0.25)) for step in range(1, 2001)]
    for step, factor in {300: 30, 301: 90, 302: 20, 900: math.inf, 1500: 60}.items():
        norms[step - 1] *= factor
    watch, rows = SpikeDetector([], most_dumps=3), []
    for step, norm in enumerate(norms, start=1):
        if step % 301 == 0:
            resumed = SpikeDetector(rows, most_dumps=3)
            assert vars(resumed) == vars(watch)
        is_spike = bool(watch.observe(step, Gradient(1.0, norm)))
        rows.append(
            {
                "step": step,
                "loss": 1.0,
                "grad_norm": norm,
                "spike": is_spike,
                "skipped": norm == math.inf,
            }
        )
    assert [row["step"] for row in rows if row["spike"]] == [300, 301, 302, 900, 1500]
    assert (watch.worst_step, 301 in watch.kept, len(watch.kept)) == (900, True, 3)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="no chromium")
def test_the_report_in_a_browser(run, corpus, tmp_path):
    live = tmp_path / "live"
    train(live, corpus, "model.kind=transformer", "run.stop_at_step=3", "diagnostics.every_steps=2")
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    invoke("report", run, live, "--out", tmp_path / "report.html")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_context(offline=True, bypass_csp=True).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.click(".spike summary")
        assert SCRIPT in page.inner_text(".spike pre")
        assert "<i>corpus.jsonl" in page.inner_text(".spike")
        assert page.title().startswith("slotstack") and not page.query_selector("script, i, b")
        assert str(run) in page.inner_text("#runs") and "3 of 20" in page.inner_text("#runs")
        widths = page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth)")
        assert len(widths) == 7 and all(widths)
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
