"""The wheel, built from the sdist, as a user gets it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import JOBS, small

ROOT = JOBS.parent
FOLDERS = ["checkpoints", "data", "jobs", "model", "tools", "trainer"]


@pytest.mark.slow
def test_the_wheel_holds_one_whole_package_and_runs_beside_a_users_own_files(corpus, tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {f"slotstack/{p.relative_to(source)}" for p in source.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source], check=True, cwd=tmp_path
    )
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    (work / "data").mkdir(parents=True)
    for name in ("model.py", "data/__init__.py", "tokenizers.py", "random.py"):
        (work / name).write_text("raise SystemExit('one of the user\\'s files was imported')")

    def slotstack(*arguments):
        code = "from slotstack.tools import cli; print(cli.__file__); cli.main()"
        (script := site / "script.py").write_text(f"if __name__ == '__main__': {code}")
        environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
        call = [sys.executable, script, *arguments]
        return subprocess.check_output(call, cwd=work, env=environment, text=True)

    assert str(site) in slotstack("train", "tiny", *small("run", corpus, "train.steps=5"))
    assert "wrote report.html" in slotstack("report", "run")
