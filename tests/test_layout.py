import ast
import subprocess
import sys
from pathlib import Path

import pytest

from slotstack.trainer.job_file import _TYPES

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "model": set(),
    "data": set(),
    "checkpoints": {"model"},
    "trainer": {"model", "data", "checkpoints"},
    "tools": {"model", "data", "checkpoints", "trainer"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    siblings = {
        node.module.partition(".")[0]
        for path in (ROOT / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.level == 2
    }
    assert siblings == MAY_IMPORT[folder]


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("tools.cli tools.watch data.reader", {"torch"}),
        ("trainer.assembly tools.bench", {"deepspeed", "datasets", "wandb"}),
    ],
)
def test_heavy_libraries_are_imported_only_when_used(modules, heavy):
    imports = "".join(f"import slotstack.{module}; " for module in modules.split())
    code = f"{imports}import sys; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_manual_lists_each_key():
    table = [
        line.split("|")[1]
        for line in (ROOT / "docs/jobs.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    keys = {key.strip(" `") for cell in table for key in cell.split(",") if "." in key}
    assert keys == _TYPES.keys()
