"""The image gets the whole package, and its entry point under Compose retries and then waits."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def test_the_image_gets_every_file_of_the_package():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    copied = {path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])}
    tops = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    kinds = ".py", ".yaml", ".html", ".typed"
    needed = {
        path for top in tops.values() for path in (ROOT / top).rglob("*") if path.suffix in kinds
    }
    assert needed - copied == set()


def test_compose_passes_on_where_a_key_is_meant_to_go():
    passed = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["train"][
        "environment"
    ]
    assert {"WANDB_MODE", "WANDB_BASE_URL", "HF_ENDPOINT", "AWS_REGION", "AWS_ENDPOINT_URL"} <= {
        *passed
    }


@pytest.mark.parametrize(("code", "tries"), [(0, 1), (2, 1), (1, 3), (75, 3)])
def test_a_job_is_tried_again_only_where_that_may_help(tmp_path, code, tries):
    (program := tmp_path / "slotstack").write_text(f'#!/bin/sh\necho "$@"\nexit {code}\n')
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    call = [ROOT / "docker/keep-training.sh", "train", "tiny"]
    with subprocess.Popen(call, env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(tries + 1)]
        is_waiting = process.poll() is None
        process.terminate()
    assert lines[:-1] == ["train tiny\n"] * tries and f"ended with {code}" in lines[-1]
    assert is_waiting
