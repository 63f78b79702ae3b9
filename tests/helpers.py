"""Small corpora, and ways to run a small job."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import psutil
import torch
from typer.testing import CliRunner

from slotstack.checkpoints.folder import Folder
from slotstack.data.order.corpus import Corpus
from slotstack.data.order.held_out import hold_out
from slotstack.data.order.stream import Order, training_batches
from slotstack.data.settings import DataSettings
from slotstack.data.sources.listing import find_source
from slotstack.data.tokenizer import load_tokenizer
from slotstack.tools.cli import app
from slotstack.trainer import loop
from slotstack.trainer.config.job_file import load_job
from slotstack.trainer.monitoring.metrics import read_rows
from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.recorder import FolderRecorder

JOBS = Path(__file__).parent.parent / "jobs"
WORDS = "the a slot gate head reads writes keeps never every small layer token café 槽".split()  # noqa: SIM905
# Seven rows in passes of two: no number of ranks but one divides them, and that has a short pass.
SMALL = [
    "model.width=32",
    "model.layers=2",
    "model.head_dim=16",
    "data.context=32",
    "data.validation_tokens=640",
    "train.batch_tokens=224",
    "train.micro_batch=2",
    "train.precision=fp32",
    "train.steps=20",
    "schedule.warmup_steps=2",
    "validation.every_steps=5",
    "checkpoint.every_steps=5",
    "wandb.mode=disabled",
]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [f"{n} " + " ".join(draw.choices(WORDS, k=draw.randint(3, 30))) for n in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts))
    return path


def tokenizer_json():
    """A byte-level BPE with a few merges, in the shape of GPT-2's file."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["e", "a"]]
    tokens = [*alphabet, *map("".join, merges), "<|endoftext|>"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    spec = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 260, "content": tokens[260], "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }
    return json.dumps(spec).encode()


def open_corpus(source, **values):
    defaults = {"tokenizer": "bytes", "context": 32, "validation_tokens": 320, "probe_rate": 0.05}
    settings = DataSettings(source=str(source), **defaults | values)
    return Corpus(
        find_source(settings.source, version=settings.version), settings, load_tokenizer(settings)
    )


def documents(source, **settings):
    corpus = open_corpus(source, **settings)
    found = [
        d for f in corpus.source.files for chunk in corpus.chunks(f) for d in chunk.documents()
    ]
    return [bytes(document.tolist()).decode() for document in found]


def batch_hashes(source, steps=8, seed=0, rows=4, **values):
    corpus = open_corpus(source, **values)
    batches = training_batches(corpus, hold_out(corpus), Order(seed, rows))
    return [batch.batch_hash for batch in islice(batches, steps)]


def small(run, source, *overrides):
    return [*SMALL, f"run.dir={run}", f"data.source={source}", *overrides]


def train_here(job, overrides=()):
    """As one rank on the CPU, in this process."""
    with mock.patch("slotstack.trainer.distributed.hardware.has_gpus", return_value=False):
        loop.train(load_job(str(job), overrides))


def train(run, source, *overrides):
    train_here("tiny", small(run, source, *overrides))
    return metrics(run)


def _environment(gpu=False, **more):
    values = os.environ | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | more
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def started(
    arguments, ranks=1, options=("--standalone",), job="tiny.yaml", prefix=(), cwd=None, **env
):
    """A real torchrun, which is killed with all its children if it outlives the block."""
    launcher = [*prefix, sys.executable, "-m", "torch.distributed.run", *options]
    command = [*launcher, f"--nproc-per-node={ranks}", JOBS / job, *arguments]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=_environment(**env),
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_all(process)
        process.stdout.close()


def workers(process):
    return psutil.Process(process.pid).children()


def kill_all(process):
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for member in family:
        try:
            member.kill()
        except psutil.NoSuchProcess:
            continue
    process.wait()


def torchrun(arguments, ranks=1, **more):
    with started(arguments, ranks, **more) as process:
        output = process.communicate(timeout=580)[0]
    assert process.returncode == 0, output
    return output


def command(*arguments, cwd=None, **env):
    """The installed `slotstack`, as a user calls it."""
    program = Path(sys.executable).with_name("slotstack")
    return subprocess.run(
        [program, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=_environment(**env),
    )


def invoke(*arguments):
    """A command in this process. Returns its output, and raises its errors."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def metrics(run):
    return read_rows(Folder(str(run)))


def results(run):
    """The metrics that do not depend on the clock."""
    timings = ("tokens_per_s", "mfu", "data_wait_s", "elapsed_s")
    return [{key: row[key] for key in row if key not in timings} for row in metrics(run)]


def column(rows, key):
    return [row[key] for row in rows if key in row]


def checkpoint(run, step=None):
    return RunFolder(str(run)).checkpoints.chosen(step)


def assert_same_run(run, reference):
    """Every number in the metrics, the weights and the optimizer, bit for bit."""
    assert results(run) == results(reference)
    torch.testing.assert_close(
        checkpoint(run).tensors, checkpoint(reference).tensors, rtol=0, atol=0
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class SmallDisk:
    """A tmpfs, which can really be filled."""

    def __init__(self, path):
        (path := Path(path)).mkdir()
        self.path = path
        mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "none", path]
        subprocess.run(mount, check=True, capture_output=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self, leaving=0):
        self.empty()
        with suppress(OSError), open(self.path / "filler", "wb", buffering=0) as file:
            while (room := shutil.disk_usage(self.path).free - leaving) > 0:
                file.write(bytes(room))

    def empty(self):
        (self.path / "filler").unlink(missing_ok=True)


@contextmanager
def at_steps(actions):
    """Do something to an in-process run, just after these steps and once no save is in flight."""
    record_step = FolderRecorder.record_step

    def recording(recorder, batch, *values):
        record_step(recorder, batch, *values)
        if action := actions.pop(batch.step, None):
            wait_until(lambda: not recorder.is_saving() and recorder._files.dumps.wait(0))
            action()

    with mock.patch.object(FolderRecorder, "record_step", recording):
        yield
    assert not actions


def wandb_records(path):
    """A `.wandb` file is a 7-byte header and then records in 32 KiB blocks, as in LevelDB's log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, part = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if part in (1, 4):  # whole, or last
            yield Record.FromString(pending)
            pending = b""
        at += -at % 32768 if -at % 32768 < 7 else 0
