"""The Hub path, through `datasets` and the Hub's own client, against a server on loopback."""

import io
import json
import os
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    assert_same_run,
    batch_hashes,
    command,
    metrics,
    sentences,
    small,
    tokenizer_json,
    torchrun,
    train,
)

from slotstack.checkpoints.folder import Folder
from slotstack.data.errors import DataError, Outage
from slotstack.data.network import retry
from slotstack.data.settings import DataSettings
from slotstack.data.sources.listing import find_source
from slotstack.data.tokenizer import load_tokenizer
from slotstack.trainer.errors import printable
from slotstack.trainer.run.status import Status, write_status

SOURCE = "lab/web:sample-10BT"
OUTAGE_SECONDS = float(os.environ.get("SLOTSTACK_TEST_OUTAGE_SECONDS", 3))
CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/*/*}]
- config_name: sample-10BT
  data_files: [{split: train, path: sample/10BT/*}]
---
"""


def fineweb_file(seed, documents=1000, row_group=100):
    texts = sentences(documents, seed)
    others = ("id", "dump", "url", "date", "file_path", "language")
    columns = {"text": texts} | {name: [f"{name}{hash(t):x}" for t in texts] for name in others}
    columns |= {"language_score": [0.9] * documents, "token_count": list(map(len, texts))}
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, row_group_size=row_group)
    return out.getvalue()


FILES = {f"sample/10BT/{number:03}_00000.parquet": fineweb_file(number) for number in range(3)}
REPO = {"README.md": CARD, "data/2013/000.parquet": fineweb_file(9), **FILES}


@pytest.fixture
def local_copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy")
    for path, content in FILES.items():
        (folder / path.rpartition("/")[2]).write_bytes(content)
    return folder


def test_a_config_streams_only_its_text_column(hub, local_copy):
    commit = hub.publish("lab/web", REPO)
    expected = batch_hashes(local_copy, steps=200, rows=32)
    assert batch_hashes(f"{SOURCE}:train@{commit}", steps=200, rows=32) == expected
    reads = Counter(read for read in hub.served if read[0] in FILES)
    footers = {read for read in reads if read[2] == len(FILES[read[0]])}
    text_chunks = set()
    for path, content in FILES.items():
        footer = pq.read_metadata(io.BytesIO(content))
        for chunk in (footer.row_group(group).column(0) for group in range(10)):
            start = chunk.dictionary_page_offset
            text_chunks.add((path, start, start + chunk.total_compressed_size))
    assert reads.keys() - footers == text_chunks
    assert [reads[footer] for footer in footers] == [1] * 3
    assert reads.total() == 3 + 30 + 30  # the chunks that validation is drawn from are read twice
    assert batch_hashes("hf://datasets/lab/web/sample/10BT/*.parquet", rows=32) == expected[:8]


@pytest.mark.slow
def test_failures_and_an_outage_change_no_batch(hub, local_copy):
    hub.publish("lab/web", REPO)
    hub.failure_rate, hub.outage = 0.2, (30, OUTAGE_SECONDS)
    assert batch_hashes(SOURCE, steps=200, rows=32) == batch_hashes(local_copy, steps=200, rows=32)
    assert {"down", "hang up", "cut short", "429", "503"} <= set(hub.faults)


def test_retry_after_is_obeyed_and_a_refusal_is_not_retried(monkeypatch):
    pauses = []
    monkeypatch.setattr("tenacity.sleep_using_event", lambda _: pauses.append)

    def fail(status, **headers):
        error = OSError("https://host/file?signature=secret")
        error.status, error.headers = status, headers
        if not pauses:
            raise error
        return "content"

    with pytest.raises(OSError, match="signature"):
        retry(lambda: fail(403), "file", 10)
    with pytest.raises(Outage, match=r"\(HTTP 503\)$"):
        retry(lambda: fail(503), "file", 0)
    assert retry(lambda: fail(429, **{"Retry-After": "90"}), "file", 10) == "content"
    assert 90 <= pauses[0] < 91


@pytest.mark.slow
def test_two_ranks_download_what_one_does(hub, tmp_path):
    hub.publish("lab/web", REPO)
    find_source(SOURCE)  # the card is cached from here on
    downloaded = []
    for ranks in (1, 2):
        hub.served.clear()
        torchrun(small(tmp_path / str(ranks), SOURCE), ranks)
        downloaded.append(hub.bytes_served())
    assert 0 < downloaded[1] <= 1.2 * downloaded[0]


@pytest.mark.slow
def test_a_run_stays_on_its_first_revision_and_tokenizer(hub, tmp_path):
    commit = hub.publish("lab/web", REPO)
    hub.publish("lab/model", {"tokenizer.json": tokenizer_json()})
    train(tmp_path / "whole", SOURCE, "data.tokenizer=lab/model")
    train(tmp_path / "run", SOURCE, "data.tokenizer=lab/model", "run.stop_at_step=6")
    hub.publish("lab/web", REPO | {"sample/10BT/000_00000.parquet": fineweb_file(7)})
    del hub.repos["lab/model"]
    with pytest.raises(DataError, match=r"000_00000\.parquet has changed"):
        train(tmp_path / "run", f"{SOURCE}@main", "data.tokenizer=lab/model")
    train(tmp_path / "run", SOURCE, "data.tokenizer=lab/model")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert commit in (tmp_path / "run/job.yaml").read_text()


@pytest.mark.slow
def test_a_long_outage_saves_and_can_be_resumed(hub, local_copy, tmp_path):
    hub.publish("lab/web", REPO)
    long_run = ["train.batch_tokens=8192", "train.micro_batch=256", "train.steps=25"]
    hub.outage = 3 + 30 + 22, 10_000  # footers, the sample for validation, a block and a half
    result = command(
        "train", "tiny", *small(tmp_path / "run", SOURCE, *long_run, "data.outage_minutes=0.01")
    )
    reached = len(metrics(tmp_path / "run"))
    assert 0 < reached < 25
    assert result.returncode == 75
    assert f"can be resumed from step {reached}" in result.stderr
    assert json.loads(command("status", tmp_path / "run", "--json").stdout)["state"] == "stopped"
    hub.reset()
    hub.publish("lab/web", REPO)
    train(tmp_path / "run", SOURCE, *long_run)
    train(tmp_path / "whole", local_copy, *long_run)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_a_private_data_set_takes_the_usual_token_and_keeps_it(hub, tmp_path, monkeypatch):
    hub.publish("lab/private", {"train.parquet": fineweb_file(0)})
    hub.tokens["lab/private"] = "hf_verysecret"
    with pytest.raises(DataError, match="HF_TOKEN"):
        find_source("lab/private")
    monkeypatch.setenv("HF_TOKEN", "hf_verysecret")
    result = command("train", "tiny", *small(tmp_path, "lab/private", "wandb.mode=offline"))
    assert result.returncode == 0, result.stderr
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"verysecret" in each for each in [*written, result.stdout.encode()])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/wbe", "neither a path here nor a Hub data set"),
        ("lab/web@v9", "no revision v9"),
        ("lab/web:sample", "sample-10BT"),
        ("lab/web:sample-10BT:test", "no split 'test', only train"),
        ("hf://datasets/lab/web/nothing/*.parquet", "no files"),
    ],
)
def test_a_wrong_name_is_explained(hub, source, message):
    hub.publish("lab/web", REPO)
    with pytest.raises(DataError, match=message):
        find_source(source)


def test_a_wrong_tokenizer_is_explained(hub):
    with pytest.raises(DataError, match="gtp2: it is neither"):
        load_tokenizer(DataSettings("-", tokenizer="lab/gtp2"))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("tenacity.sleep_using_event", lambda _: lambda seconds: None)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the Hub's client retries too


def test_a_refusal_from_the_cdn_is_waited_out(hub, local_copy, no_pauses):
    hub.publish("lab/web", REPO)
    find_source(SOURCE)
    hub.cdn_faults = [403, 401, 403]
    assert batch_hashes(SOURCE) == batch_hashes(local_copy) and hub.cdn_faults == []


@pytest.mark.parametrize(("status", "message"), [(402, "HF_TOKEN"), (404, "parquet")])
def test_a_failed_read_is_explained_without_its_signed_url(hub, tmp_path, status, message):
    hub.publish("lab/web", REPO)
    find_source(SOURCE)
    hub.cdn_faults = [status] * 100
    with pytest.raises(DataError, match=message) as raised:
        batch_hashes(SOURCE)
    write_status(Folder(str(tmp_path)), Status("failed", 0, 1, str(raised.value)))
    assert "verysecret" not in printable(str(raised.value)) + (tmp_path / "status.json").read_text()


@pytest.mark.parametrize("form", ["lab/{}:sample-10BT", "hf://datasets/lab/{}/sample/*/*.parquet"])
def test_a_fault_at_any_request_of_the_first_listing_changes_nothing(hub, no_pauses, form):
    def listed(repo, planned):
        hub.requests.clear()
        hub.publish(f"lab/{repo}", REPO)
        hub.planned = planned
        return find_source(form.format(repo)).record.files

    name = f"r{len(form)}"
    expected = listed(name, {})
    for number in range(1, len(hub.requests) + 1):
        faults = dict.fromkeys(range(number, number + 8), "503")  # more than the client retries
        assert listed(f"{name}-{number}", faults) == expected


def test_a_rate_limit_is_waited_out_for_longer_than_an_outage(monkeypatch):
    pauses = []
    monkeypatch.setattr("tenacity.sleep_using_event", lambda _: pauses.append)

    def limited_twice():
        error = OSError()
        error.status, error.headers = 429, {"RateLimit": '"resolvers";r=0;t=280'}
        if len(pauses) < 2:
            raise error

    retry(limited_twice, "file", minutes=0)
    assert [int(pause) // 10 for pause in pauses] == [28, 28]
