"""The JSON files under diagnostics/ and spikes/, and validation.json."""

import json
import logging
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...checkpoints.folder import Folder
from .metrics import finite

log = logging.getLogger(__name__)

DIAGNOSTICS = "diagnostics"
SPIKES = "spikes"
VALIDATION_FILE = "validation.json"


def _name(step: int) -> str:
    return f"step_{step:08}.json"


def dumped_steps(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"step_(\d{8})\.json", name) for name in folder.names())
    return [int(match[1]) for match in matches if match]


def read_dumps(run: Folder, kind: str) -> list[dict[str, Any]]:
    folder = run / kind
    contents = (folder.read(_name(step)) for step in dumped_steps(folder))
    return [json.loads(content) for content in contents if content]  # a live run removes some


class DumpWriter:
    """In the background and in order. Losing a dump never ends a run."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._worker = ThreadPoolExecutor(1)

    def write(self, kind: str, dump: dict[str, Any]) -> None:
        self._submit(lambda: (self._run / kind).write(_name(dump["step"]), _encoded(dump)))

    def write_validation(self, losses: dict[str, Any]) -> None:
        self._submit(lambda: self._run.write(VALIDATION_FILE, _encoded(losses)))

    def keep_only(self, kind: str, steps: Collection[int]) -> None:
        def remove_others() -> None:
            folder = self._run / kind
            for step in dumped_steps(folder):
                if step not in steps:
                    folder.remove(_name(step))

        self._submit(remove_others)

    def flush(self) -> None:
        self._worker.submit(int).result()

    def _submit(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                action()
            except Exception as error:
                log.warning("could not write a dump to %s: %s", self._run.url, error)

        self._worker.submit(attempt)


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(finite(content)).encode()
