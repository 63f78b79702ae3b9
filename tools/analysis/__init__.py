"""Each analysis takes a `Subject`, and returns what `--json` prints.

A new one is a module with a function of its name and a function `tables`, and a line in `ANALYSES`.
Modules are imported on first use, so that the command line can list the names without torch.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

# Each analysis's module, and then the options that it takes after the subject.
ANALYSES = {
    "heads": ("head_sweep",),
    "patch": ("patching", "prompts"),
    "sources": ("gate_sources",),
    "additive": ("additivity",),
    "linguistic": ("linguistics", "treebank"),
    "margin": ("margins",),
    "circuits": ("agreement", "known"),
}


def module_of(analysis: str) -> ModuleType:
    return import_module(f".{ANALYSES[analysis][0]}", __name__)


def __getattr__(name: str) -> Any:
    if name == "Subject":
        return import_module(".subject", __name__).Subject
    if name in ANALYSES:
        return getattr(module_of(name), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
