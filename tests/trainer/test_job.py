import ast

import pytest
from helpers import JOBS, command, small, started
from hypothesis import given
from hypothesis import strategies as st

from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.config.yaml_io import dump_yaml, parse_yaml
from slotstack.trainer.errors import JobError
from slotstack.trainer.optim.schedule import Schedule


def job_file(tmp_path, text, *overrides, name="mine.yaml"):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_job(str(path), overrides)


def test_the_main_job_is_the_cards_recipe():
    job = load_job("delta_236m")
    assert job.run.dir == "runs/delta_236m"
    assert (job.train.steps, job.train.batch_tokens, job.data.context) == (38_146, 262_144, 1024)
    assert (job.optimizer.lr, job.train.clip, job.data.probe_rate) == (4e-4, 1, 0.002)
    assert (job.engine.name, job.engine.zero_stage, job.train.compile) == ("deepspeed", 1, True)


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_job_is_a_job_and_a_python_program(path):
    assert load_job(str(path)).run.dir == f"runs/{path.stem}"
    assert "main()" in map(ast.unparse, ast.parse(path.read_text()).body)


def test_later_settings_win(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "extends: tiny\ntrain: {steps: 50, clip: 2}\nrun: {seed: 3}"
    )
    job = job_file(tmp_path, "extends: base.yaml\ntrain: {steps: 60}\nrun: {seed: 4}", "run.seed=5")
    assert (job.optimizer.beta2, job.model.width, job.train.clip) == (0.95, 96, 2)
    assert (job.train.steps, job.run.seed, job.run.dir) == (60, 5, "runs/mine")


def test_a_file_may_extend_the_shipped_job_of_its_own_name(tmp_path):
    assert job_file(tmp_path, "extends: tiny", name="tiny.yaml") == load_job("tiny")


def test_values_mean_what_they_look_like(tmp_path):
    job = job_file(
        tmp_path,
        "extends: tiny\noptimizer:\n  lr: 4e-4\nwandb:\ntrain.steps: 1_000",
        "data.source=*.jsonl",
        "run.dir=1.10",
        "data.validation_tokens=1e4",
        "checkpoint.milestone_steps=null",
        "train.compile=False",
        "wandb.group=a=b",
    )
    assert (job.optimizer.lr, job.train.steps, job.data.validation_tokens) == (0.0004, 1000, 10_000)
    assert (job.data.source, job.run.dir, job.wandb.group) == ("*.jsonl", "1.10", "a=b")
    assert (job.checkpoint.milestone_steps, job.train.compile) == (None, False)


@pytest.mark.parametrize("text", ["no", "on", "1.10", "7", "12:30", "2027-01-05", "4e-4"])
def test_text_stays_as_typed_in_a_file_and_in_the_runs_copy(tmp_path, text):
    job = job_file(tmp_path, f"extends: tiny\nrun: {{dir: {text}}}\nwandb:\n  group: {text}")
    assert (job.run.dir, job.wandb.group) == (text, text)
    assert job_file(tmp_path, dump_yaml(job.model_dump())) == job


def test_a_folder_named_by_a_whole_number_stays_where_the_release_put_it(tmp_path):
    assert job_file(tmp_path, "extends: tiny\nrun: {dir: 2027_01_05}").run.dir == "20270105"


@pytest.mark.parametrize("text", ["100", "1_00", "0100", "1e2", "+100", "0x64", "0o144", "100."])
def test_a_number_may_be_written_in_any_of_yamls_ways(tmp_path, text):
    assert job_file(tmp_path, f"extends: tiny\ntrain:\n  steps: {text}").train.steps == 100


def test_anchors_merges_and_globs_are_understood(tmp_path):
    text = (
        "extends: tiny\nvalidation: &often {every_steps: 7}\ncheckpoint: {<<: *often, keep: 2}\n"
        "diagnostics: {<<: *often, every_steps: 9}\ndata: &often {source: s3://a/b?.txt}"
    )
    job = job_file(tmp_path, text)
    assert (job.checkpoint.every_steps, job.diagnostics.every_steps) == (7, 9)
    assert job.data.source == "s3://a/b?.txt"


@given(st.text() | st.from_regex(r"[-+.\d_exo]{1,6}", fullmatch=True) | st.floats(allow_nan=False))
def test_what_is_written_is_read_back(value):
    assert parse_yaml(dump_yaml({"key": value}), "") == {"key": value}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_saved_on_windows(tmp_path, encoding):
    text = (JOBS / "tiny.yaml").read_text().replace("\n", "\r\n").encode(encoding)
    assert job_file(tmp_path, text, name="tiny.yaml") == load_job("tiny")


def test_the_launcher_line_is_never_evaluated(tmp_path):
    mark = tmp_path / "ran"
    job_file(tmp_path, f"launcher: 0; open({str(mark)!r}, 'w')\nextends: tiny")
    with pytest.raises(JobError, match="line 1"):
        job_file(tmp_path, f"launcher: !!python/object/apply:os.mkdir [{mark}]")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stesp: 3}", "no key train.stesp; did you mean train.steps"),
        ("trian: {steps: 3}", "did you mean train.steps"),
        ("train: {lr: 3}", "did you mean optimizer.lr"),
        ("extend: x", "did you mean extends"),
        ("train: 3", "train is a section"),
        ("train:\n  steps: 3\n  steps: 4", 'line 4: found duplicate key "steps"'),
        ("train: {steps: 3}\ntrain.steps: 4", "sets train.steps twice"),
        ("train:\n\tsteps: 3", "line 3"),
        ("model: {width: 100}", "model.width 100 is not a multiple of head_dim 24"),
        ("model: {width: 9, head_dim: 3}", "head_dim 3 must be even"),
        ("model: {kind: rnn}", "model.kind should be one of 'slotstack', 'transformer'"),
        ("model: {ffn_width: 8}", "model.ffn_width is not a setting of a slotstack"),
        ("model: {layers: 0}", "model.layers must be at least 1"),
        ("train: {batch_tokens: 1000}", "1000 is not a multiple of data.context 160"),
        ("train: {steps: -1}", "train.steps should be greater than 0"),
        ("train: {steps: true}", "train.steps cannot be True"),
        ("train: {micro_batch: lots}", "train.micro_batch should be .*integer.* or .*'auto'"),
        ("train: {precision: fp8}", "'auto', 'bf16' or 'fp32'"),
        ("optimizer: {lr: .nan}", "optimizer.lr should be"),
        ("optimizer:\n  lr: 0,004", "optimizer.lr should be a valid number"),
        ("schedule: {warmup_steps: 399}", "do not fit in train.steps"),
        ("data: {source: [a, b]}", "data.source cannot be"),
        ("run: {seed: " + "[" * 30_000 + "]" * 30_000 + "}", "nested too deeply|nesting depth"),
        # Whether this one parses depends on the recursion limit, which libraries raise.
        ("run: {seed:  " + "[" * 900 + "]" * 900 + "}", "nested too deeply|run.seed cannot be"),
        ("train: {steps: !!int [1]}", "not YAML"),
        ("#" * 70_000, "too large"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        job_file(tmp_path, "extends: tiny\n" + text)


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(JobError, match=r"data\.source must be set"):
        job_file(tmp_path, "train: {steps: 3}")
    with pytest.raises(JobError, match=r"shipped jobs are: .*tiny"):
        load_job("tiyn")
    with pytest.raises(JobError, match="key=value"):
        load_job("tiny", ["train.steps"])
    (tmp_path / "other.yaml").write_text("extends: mine")
    with pytest.raises(JobError, match="extends itself"):
        job_file(tmp_path, "extends: other")


@pytest.mark.parametrize(
    "override", ["run.dir=s3://key:hunter2@bucket/run", "data.source=https://h/a.txt?sig=hunter2"]
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(override):
    with pytest.raises(JobError, match="through the environment") as error:
        load_job("tiny", [override])
    assert "hunter2" not in str(error.value)


def test_the_schedule_warms_holds_and_decays():
    rates = [Schedule(2, steps=10, warmup_steps=2, decay_steps=3).lr(s) for s in range(1, 11)]
    assert rates == pytest.approx([1, 2, 2, 2, 2, 2, 2, 1, 2 - 2**0.5, 2 - 3**0.5])
    assert load_job("delta_236m").lr_schedule == Schedule(4e-4, 38_146, 762, 7629)


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["train.stesp=3", "data.source=./nowhere.jsonl"])
def test_a_mistake_is_told_once_and_leaves_nothing(tmp_path, corpus, mistake):
    arguments = small(tmp_path / "run", corpus, mistake)
    with started(arguments, ranks=2) as process:
        output = process.communicate()[0]
    assert process.returncode != 0
    assert output.count("error: ") == 1
    result = command("train", "tiny", *arguments, "--nproc", 2)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert result.stderr in output
    assert not (tmp_path / "run").exists()
