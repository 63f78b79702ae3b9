"""A mistake gets one clear message, which holds no secret and no escape code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import command, small, train, wait_until

from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.errors import JobError, printable


@pytest.mark.parametrize("key", ["data.source", "data.validation_source", "run.dir"])
@pytest.mark.parametrize(
    "url", ["https://SECRET@host/a", "HTTP://SECRET@host", "simplecache::https://SECRET@h/a"]
)
def test_a_token_in_a_url_is_refused(key, url):
    with pytest.raises(JobError, match="could be a secret") as raised:
        load_job("tiny", [f"{key}={url}"])
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("403 for url 'https://cdn/a?Sig=S&b=1' here", "403 for url 'https://cdn/a' here"),
        ("https://S@host/a and ftp://user:S@host/b", "https://host/a and ftp://host/b"),
        (
            "sftp://user@host/run, hf://datasets/a/b@main/c?",
            "sftp://user@host/run, hf://datasets/a/b@main/c?",
        ),
        ("a\x1b[2J\x9bb\n\tc", "a\ufffd[2J\ufffdb\n\tc"),
    ],
)
def test_a_message_loses_its_secrets_and_escape_codes(text, expected):
    assert printable(text) == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.width=1000000", "parameters, which need over"),
        ("model.layers=1000000", "at most 1,024"),
        ("train.batch_tokens=32000000000000", "train.batch_tokens"),
    ],
)
def test_a_size_that_cannot_fit_is_refused(tmp_path, corpus, setting, message):
    with pytest.raises(JobError, match=message):
        train(tmp_path / "run", corpus, setting)
    assert not (tmp_path / "run").exists()


def test_a_hang_time_of_ages_is_taken(tmp_path, corpus):
    assert len(train(tmp_path, corpus, "run.hang_minutes=1e12", "run.stop_at_step=1")) == 1


@pytest.mark.slow
def test_escape_codes_in_a_files_name_do_not_reach_the_terminal(tmp_path):
    (tmp_path / "a\x1b]0;title\x07.jsonl").write_text("{broken\n")
    result = command("train", "tiny", *small(tmp_path / "run", tmp_path))
    assert result.returncode == 2 and "title" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.slow
def test_ctrl_c_as_the_reader_starts_is_no_crash(tmp_path, corpus):
    program = Path(sys.executable).with_name("slotstack")
    call = [program, "train", "tiny", "--nproc=1", *small(tmp_path, corpus)]
    with subprocess.Popen(call, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_until(
            lambda: any(
                "_serve" in " ".join(each.cmdline())
                for each in psutil.Process(process.pid).children()
            )
        )
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors) == (130, "")
