import json

import pytest
from helpers import command, invoke, small, tokenizer_json

from slotstack.tools.bench import check
from slotstack.tools.bench.check import judge_all_reduce
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.errors import JobError


def test_the_main_job_has_the_cards_parameter_count(hub):
    spec = json.loads(tokenizer_json())
    spec["model"]["vocab"] |= {f"word{number}": number for number in range(261, 50_257)}
    hub.publish("openai-community/gpt2", {"tokenizer.json": json.dumps(spec).encode()})
    report = json.loads(invoke("check", "delta_236m", "--settings-only", "--json"))
    assert (report["parameters"], report["vocab_size"]) == (236_555_904, 50_304)


@pytest.mark.slow
def test_a_sound_job_passes_and_is_priced(tmp_path, corpus):
    options = ["--nproc", 2, "--steps", 2, "--price", 3, "--json"]
    result = command("check", "tiny", *small(tmp_path / "a/run", corpus), *options)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True), result.stderr
    assert " ".join(report["checks"]) == (
        "settings storage source budget wandb all-reduce compiler memory trial speed"
    )
    assert f"costing {report['cost']:,.2f} at 3 a GPU-hour" in report["checks"]["speed"]["detail"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("done", "hours", "cost"), [(0, 27.78, 44.44), (19_073, 13.89, 22.22)])
def test_the_main_job_at_a_known_speed_has_a_known_price(monkeypatch, done, hours, cost):
    """Ten billion tokens at 100,000 a second take 27.8 hours, on four GPUs at 0.40 each."""
    found = {"device": "GPU", "all_reduce": {"is_right": True, "bytes_per_s": 1}, "compiles": True}
    found |= {"needed_bytes": 1, "usable_bytes": 2, "micro_batch": 1, "peak_bytes": 1}
    monkeypatch.setattr(check, "on_ranks", lambda *_: (0, found | {"tokens_per_s": 100_000}))
    job = load_job("delta_236m", ["data.tokenizer=bytes", "model.width=128"])
    checklist = check.Checklist(job, print, facts={"resumes_from_step": done})
    checklist.settings()
    checklist.devices(ranks=4, steps=3, price=0.40)
    assert [checklist.facts[key] for key in ("hours", "cost")] == pytest.approx([hours, cost], 1e-3)


@pytest.mark.slow
def test_each_fault_is_listed(tmp_path, corpus):
    faults = ["train.steps=9000", "wandb.mode=online", "checkpoint.keep=1e12"]
    result = command("check", "tiny", *small(tmp_path / "run", corpus, *faults), "--json")
    failed = {n: c["detail"] for n, c in json.loads(result.stdout)["checks"].items() if not c["ok"]}
    assert (result.returncode, list(failed)) == (2, ["storage", "budget", "wandb"])
    assert "data.passes=" in failed["budget"] and "wandb login" in failed["wandb"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["check", "train"])
def test_a_missing_compiler_is_named(tmp_path, corpus, name):
    environment = {"CXX": "/no/such/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "compiled")}
    arguments = small(tmp_path / "run", corpus, "train.compile=true")
    result = command(name, "tiny", *arguments, **environment)
    assert result.returncode == 2 and "python3-dev" in result.stderr
    assert "/no/such/g++" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_fault_in_the_dump_fails_the_check(tmp_path, corpus):
    (tmp_path / "scipy.py").write_text("raise ImportError('only a dump imports this')")
    arguments = small(tmp_path / "run", corpus)
    result = command("check", "tiny", *arguments, PYTHONPATH=str(tmp_path))
    assert result.returncode == 2 and "FAILED  trial" in result.stdout
    assert "diagnostics.py" in result.stderr


@pytest.mark.parametrize("found", [{}, {"all_reduce": {"is_right": False}}])
def test_a_hung_or_wrong_all_reduce_gets_the_peer_to_peer_advice(found):
    with pytest.raises(JobError, match="NCCL_P2P_DISABLE=1"):
        judge_all_reduce({"device": "NVIDIA GeForce RTX 4090"} | found, ranks=4)
