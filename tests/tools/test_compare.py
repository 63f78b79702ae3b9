import json
import statistics

import numpy as np
import pytest
from helpers import JOBS, SMALL, contents, invoke, metrics, train, train_here

from slotstack.tools.experiments import compare, study
from slotstack.trainer.errors import JobError, RunFailed


@pytest.fixture(scope="module")
def runs(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("runs")
    for kind in ("slotstack", "transformer"):
        for seed in (0, 1):
            train(folder / f"{kind}{seed}", corpus, f"model.kind={kind}", f"run.seed={seed}")
    return folder


def compared(runs, ours, theirs, *options):
    sides = [[runs / name for name in side.split()] for side in (ours, theirs)]
    return invoke("compare", *sides[0], "--against", *sides[1], *options)


def test_a_run_against_itself_gives_exactly_nothing(runs):
    result = json.loads(compared(runs, "slotstack0", "slotstack0", "--json"))
    assert (result["gap"], result["document_interval"], result["seed_interval"]) == (
        0,
        [0, 0],
        None,
    )
    assert result["verdict"] == "no detectable difference; one seed cannot show seed noise"


def test_runs_are_paired_by_seed(runs, tmp_path):
    sides = "slotstack0 slotstack1", "transformer1 transformer0"
    result = json.loads(compared(runs, *sides, "--json", "--out", tmp_path / "a.html"))
    final = {run.name: metrics(run)[-1]["val_loss"] for run in runs.iterdir()}
    gaps = [final[f"slotstack{seed}"] - final[f"transformer{seed}"] for seed in (0, 1)]
    assert (result["gap_by_seed"], result["gap"]) == (
        pytest.approx(gaps),
        pytest.approx(np.mean(gaps)),
    )
    low, high = result["document_interval"]
    assert low < result["gap"] < high
    reach = 12.706 * statistics.stdev(gaps) / 2**0.5  # Student's t for one degree of freedom
    assert result["seed_interval"][1] - result["gap"] == pytest.approx(reach, 1e-4)
    assert [point["tokens"] for point in result["against"]["curve"]] == [1120, 2240, 3360, 4480]
    assert result["verdict"] in compared(runs, *sides)
    assert result["verdict"] in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("by_documents", "by_seeds", "expected"),
    [
        ((0.1, 0.3), (0.05, 0.35), "b has the lower loss, by 0.2000 nats a token"),
        ((0.1, 0.3), (-0.1, 0.5), "no detectable difference"),
        ((-0.1, 0.5), (0.1, 0.3), "no detectable difference"),
    ],
)
def test_a_winner_must_clear_both_kinds_of_noise(by_documents, by_seeds, expected):
    result = {"gap": 0.2, "runs": {"label": "a"}, "against": {"label": "b"}}
    intervals = {"document_interval": by_documents, "seed_interval": by_seeds}
    assert compare.verdict(result | intervals) == expected


def test_the_interval_covers_the_true_gap_95_times_in_100():
    random, covered = np.random.default_rng(0), 0
    for _ in range(600):
        tokens = np.ceil(random.lognormal(6, 1, size=400))
        # Each document has a gap of its own, which no number of its tokens averages away.
        gaps = tokens * random.normal(0.07, 0.05, 400) + np.sqrt(tokens) * random.normal(
            0, 0.5, 400
        )
        low, high = compare.document_interval(gaps, tokens, resamples=600)
        covered += low <= 0.07 <= high
    print(f"covered {covered / 600:.1%}")
    assert 0.92 <= covered / 600 <= 0.975


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.layers=3", "differ in parameters"),
        ("train.steps=19", r"tokens \(4,480 and 4,256\)"),
        ("data.validation_tokens=320", "validation sets"),
        ("data.probe_rate=0.01", "different batches, from step 1"),
        ("run.seed=5", r"seeds differ.*\[0\] and \[5\]"),
        ("run.stop_at_step=10", "stopped at step 10 of 20"),
    ],
)
def test_an_unfair_pair_is_refused(runs, corpus, tmp_path, change, message):
    train(tmp_path, corpus, change)
    with pytest.raises(JobError, match=message):
        compared(runs, "slotstack0", str(tmp_path))


def test_a_side_is_one_model(runs):
    with pytest.raises(JobError, match=r"on one side: model\.kind"):
        compared(runs, "slotstack0 transformer1", "transformer0 transformer1")
    with pytest.raises(JobError, match="the form is"):
        invoke("compare", runs / "slotstack0", runs / "slotstack1")


@pytest.fixture
def launches(monkeypatch):
    """A study's runs, each in this process."""
    launched = []

    def spawn(_, arguments, ranks):
        launched.append(arguments[-1].rpartition("/")[2])
        try:
            train_here(arguments[0], arguments[1:])
        except RunFailed:
            return 1
        return 0

    monkeypatch.setattr(study, "spawn", spawn)
    return launched


def study_file(folder, corpus, **changes):
    content = {
        "variants": {"a": {"job": "tiny"}, "b": {"job": "tiny_baseline"}},
        "settings": [*SMALL, f"data.source={corpus}"],
        "learning_rates": [1e-4, 1e-2, 1e30],
        "seeds": [0, 1],
    }
    (folder / "study.yaml").write_text(json.dumps(content | changes))
    return folder / "study.yaml"


@pytest.mark.slow
def test_a_study_tunes_repeats_compares_and_resumes(corpus, tmp_path, launches):
    arguments = ["study", study_file(tmp_path, corpus), "--out", tmp_path / "out"]
    with pytest.raises(study.Reported, match="0"):
        invoke(*arguments, "run.stop_at_step=9")
    output = invoke(*arguments)
    assert "a: the best rate is 0.01 (" in output and "1e+30: diverged" in output
    assert launches[-2:] == ["a-lr0.01-seed1", "b-lr0.01-seed1"] and len(launches) == 1 + 6 + 2
    result = json.loads((tmp_path / "out/study.json").read_text())
    assert result["comparisons"]["b"]["verdict"] in (tmp_path / "out/a-against-b.html").read_text()

    launches.clear()
    before = contents(tmp_path / "out/a-lr0.01-seed1")
    assert invoke(*arguments) in output
    assert not launches and contents(tmp_path / "out/a-lr0.01-seed1") == before
    study_file(tmp_path, corpus, learning_rates=[1e-4, 1e-2])
    assert "0.01, at the edge" in invoke(*arguments)


def test_a_study_without_rates_measures_each_run(corpus, tmp_path, launches):
    variants = {
        "a": {"job": "tiny"},
        "b": {"job": "tiny", "settings": ["model.layers=2", "model.width=48"]},
    }
    changes = {"learning_rates": [], "measure": "positions", "parameter_tolerance": 1}
    output = invoke(
        "study", study_file(tmp_path, corpus, variants=variants, **changes), "--out", tmp_path
    )
    assert launches == ["a-seed0", "a-seed1", "b-seed0", "b-seed1"]
    result = json.loads((tmp_path / "study.json").read_text())
    assert list(result["figures"]["b"]) == ["val_loss", "0-63", "64-255", "256-639"]
    line = 2 * max(statistics.stdev(each["val_loss"]) for each in result["figures"].values())
    assert f"two deviations of a side ({line:.4f})" in output


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"job": "tiny", "settings": ["model.layers=5"]}, "differ in parameters"),
        ({"job": "tiny", "settings": ["train.steps=30"]}, "same batches: train.steps"),
        ({"jbo": "tiny"}, "variants.b.jbo"),
    ],
)
def test_an_unfair_study_is_refused_before_any_run(corpus, tmp_path, launches, variant, message):
    path = study_file(tmp_path, corpus, variants={"a": {"job": "tiny"}, "b": variant})
    with pytest.raises(JobError, match=message):
        invoke("study", path, "--out", tmp_path / "out")
    assert not launches


@pytest.mark.parametrize("name", [path.stem for path in sorted(JOBS.glob("studies/*.yaml"))])
def test_shipped_studies_get_as_far_as_their_first_run(name, tmp_path, monkeypatch):
    monkeypatch.setattr(study, "spawn", lambda *_: 9)
    with pytest.raises(study.Reported, match="9"):
        invoke("study", name, "--out", tmp_path, *["data.tokenizer=bytes"] * ("236m" in name))
