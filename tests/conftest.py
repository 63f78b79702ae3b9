import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from fake_hub import FakeHub
from hypothesis import settings

# Libraries read these as they are imported, so they are set before any test module is.
_HOME = Path(tempfile.mkdtemp(prefix="slotstack-tests-"))
_HUB = FakeHub()
for _name in [name for name in os.environ if name.startswith(("AWS_", "HF_", "WANDB_"))]:
    del os.environ[_name]
os.environ |= {
    "SLOTSTACK_CACHE": str(_HOME / "cache"),
    "HF_HOME": str(_HOME / "hub"),
    "HF_ENDPOINT": _HUB.url,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "NETRC": str(_HOME / "netrc"),
    "WANDB_BASE_URL": _HUB.url,
    "WANDB_CACHE_DIR": str(_HOME / "wandb"),
    "WANDB_CONFIG_DIR": str(_HOME / "wandb"),
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
}

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    import torch

    # The slowest files go first, so that no worker is left with one of them at the end.
    slowest = ("null_gpu", "engines", "interruptions", "hub", "spikes", "bench", "watchdog")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slowest)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture
def hub():
    from huggingface_hub import HfFileSystem

    yield _HUB
    _HUB.reset()
    HfFileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from helpers import sentences, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", sentences(1500))


@pytest.fixture(scope="session")
def _s3():
    from s3_server import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def s3(_s3):
    yield _s3
    _s3.reset()


@pytest.fixture
def small_disk(tmp_path):
    from helpers import SmallDisk

    try:
        disk = SmallDisk(tmp_path / "disk")
    except subprocess.CalledProcessError:
        pytest.skip("this user may not mount a tmpfs")
    with disk:
        yield disk
