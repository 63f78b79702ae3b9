"""Running one of the tools' functions on several ranks, and getting the lead's result back."""

import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..trainer.errors import Reported
from ..trainer.launch import as_rank
from ..trainer.ranks import Ranks
from .spawn import spawn

Task = Callable[[dict[str, Any], Ranks], Any]


def on_ranks(task: Task, request: dict[str, Any], ranks: int) -> Any:
    """The request and the result travel as JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        arguments = [task.__module__, task.__name__, json.dumps(request), str(result)]
        if code := spawn(__name__, arguments, ranks):
            raise Reported(code)
        return json.loads(result.read_bytes())


def _serve(module: str, name: str, request: str, result: str) -> None:
    ranks = Ranks()
    answer = getattr(importlib.import_module(module), name)(json.loads(request), ranks)
    if ranks.is_lead:
        Path(result).write_text(json.dumps(answer))
    ranks.close()


if __name__ == "__main__":
    as_rank(lambda: _serve(*sys.argv[1:]))
