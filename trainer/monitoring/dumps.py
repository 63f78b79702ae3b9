"""These functions read and write diagnostics/, spikes/ and validation.json."""

import json
import re
from collections.abc import Collection, Container
from contextlib import suppress
from typing import Any

from ...checkpoints.folder import Folder
from ..background import BackgroundWriter
from .metrics import finite

DIAGNOSTICS = "diagnostics"
SPIKES = "spikes"
VALIDATION_FILE = "validation.json"


def _name(step: int) -> str:
    return f"step_{step:08}.json"


def dumped_steps(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"step_(\d{8})\.json", name) for name in folder.names())
    return [int(match[1]) for match in matches if match]


def read_dumps(run: Folder, kind: str, steps: Container[int] | None = None) -> list[dict[str, Any]]:
    folder = run / kind
    wanted = [step for step in dumped_steps(folder) if steps is None or step in steps]
    return [dump for step in wanted if (dump := read_dump(folder, _name(step)))]


def read_dump(folder: Folder, name: str) -> dict[str, Any] | None:
    """Return a stored dump, or None if it is damaged or gone, as a live run removes some."""
    with suppress(ValueError):
        if isinstance(dump := json.loads(folder.read(name) or b""), dict) and "step" in dump:
            return dump
    return None


class DumpWriter(BackgroundWriter):
    def __init__(self, run: Folder) -> None:
        super().__init__(f"could not write to {run.url}")
        self._run = run

    def write(self, kind: str, dump: dict[str, Any]) -> None:
        self.submit(lambda: (self._run / kind).write(_name(dump["step"]), encoded(dump)))

    def keep_only(self, kind: str, steps: Collection[int]) -> None:
        def remove_others() -> None:
            folder = self._run / kind
            for step in dumped_steps(folder):
                if step not in steps:
                    folder.remove(_name(step))

        self.submit(remove_others)


def encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(finite(content)).encode()
