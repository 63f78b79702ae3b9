"""`on_ranks` runs one of the tools' functions on several ranks, and returns rank 0's findings."""

import importlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..trainer.config.job import RunSettings
from ..trainer.distributed.ranks import Ranks
from ..trainer.errors import Reported
from ..trainer.launch import as_rank
from .spawn import spawn

Findings = dict[str, Any]
Task = Callable[[dict[str, Any], Ranks], Iterator[Findings]]


def on_ranks(
    task: Task, request: dict[str, Any], ranks: int, hang_minutes: float = RunSettings.hang_minutes
) -> tuple[int, Findings]:
    """Return the exit code and all that rank 0 yielded, even if it then hung or crashed."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "findings.json")
        result.write_text("{}")
        call = [task.__module__, task.__name__, json.dumps(request), str(hang_minutes), str(result)]
        if (code := spawn(__name__, call, ranks)) > 128:  # a signal ends the whole command
            raise Reported(code)
        return code, json.loads(result.read_bytes())


def _serve(module: str, name: str, request: str, hang_minutes: str, result: str) -> None:
    task, ranks = getattr(importlib.import_module(module), name), Ranks(float(hang_minutes))
    findings: Findings = {}
    for found in task(json.loads(request), ranks):
        findings |= found
        if ranks.is_rank0:
            Path(result).write_text(json.dumps(findings))
    ranks.close()


if __name__ == "__main__":
    as_rank(lambda: _serve(*sys.argv[1:]))
