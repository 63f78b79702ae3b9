"""The model card's analyses. Each takes a `Subject`, and returns what `--json` prints."""

from .additivity import additive
from .agreement import circuits
from .gate_sources import sources
from .head_sweep import heads
from .linguistics import linguistic
from .margins import margin
from .patching import patch
from .subject import Subject

__all__ = ["Subject", "additive", "circuits", "heads", "linguistic", "margin", "patch", "sources"]
