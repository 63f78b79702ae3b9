import ast
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from slotstack.trainer.config.job_file import key_types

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
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(["slotstack", *path.parent.relative_to(ROOT).parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imported |= {f"{module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    siblings = {name.split(".")[1] for name in imported if name.startswith("slotstack.")}
    assert siblings - {folder} == MAY_IMPORT[folder]


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("tools.cli tools.runs.status data.loader", {"torch"}),
        ("trainer.loop tools.bench.command", {"deepspeed", "datasets", "wandb"}),
    ],
)
def test_heavy_libraries_are_imported_only_when_used(modules, heavy):
    imports = "".join(f"import slotstack.{module}; " for module in modules.split())
    code = f"{imports}import sys; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("top", [*MAY_IMPORT, "tests"])
def test_no_folder_is_a_heap(top):
    folders = Counter(path.parent for path in (ROOT / top).rglob("[!_]*.py"))
    assert max(folders.values()) <= 12, folders


def test_the_manual_lists_each_key():
    table = [
        line.split("|")[1]
        for line in (ROOT / "docs/jobs.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    keys = {key.strip(" `") for cell in table for key in cell.split(",") if "." in key}
    assert keys == key_types().keys()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_manuals_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
