"""`slotstack analyze`: some analyses of one model, or of two side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...trainer.errors import JobError
from ..reporting.tables import Table
from . import additivity, agreement, gate_sources, head_sweep, linguistics, margins, patching
from .subject import Inapplicable, Result, Subject

_TABLES = {
    "heads": head_sweep.tables,
    "patch": patching.tables,
    "sources": gate_sources.tables,
    "additive": additivity.tables,
    "linguistic": linguistics.tables,
    "margin": margins.tables,
    "circuits": agreement.tables,
}


@dataclass(frozen=True)
class Request:
    analysis: str
    treebank: str | None = None
    old: str | None = None
    new: str | None = None

    def __post_init__(self) -> None:
        if (self.old is None) != (self.new is None):
            raise JobError("a pair needs both --old and --new")
        if self.old is not None and self.analysis != "patch":
            raise JobError("--old and --new are for `analyze patch`")
        if self.treebank and self.analysis not in ("linguistic", "all"):
            raise JobError("--treebank is for `analyze linguistic` and `analyze all`")

    def answer(self, subject: Subject, must_apply: bool) -> Result:
        """By analysis. One that does not apply to this model says why under `skipped`."""
        found: Result = {}
        prompts = None if self.old is None or self.new is None else (self.old, self.new)
        analyses: dict[str, Callable[[], Result]] = {
            "linguistic": lambda: self._linguistic(subject),  # first, as its file may be faulty
            "heads": lambda: head_sweep.heads(subject),
            "patch": lambda: patching.patch(subject, prompts),
            "sources": lambda: gate_sources.sources(subject),
            "additive": lambda: additivity.additive(subject),
            "margin": lambda: margins.margin(subject),
            "circuits": lambda: agreement.circuits(subject, found),
        }
        for name in analyses if self.analysis == "all" else [self.analysis]:
            try:
                found[name] = analyses[name]()
            except Inapplicable as reason:
                if must_apply and self.analysis != "all":
                    raise
                found[name] = {"skipped": str(reason)}
        return {"kind": subject.model.config.kind, "step": subject.step, **found}

    def _linguistic(self, subject: Subject) -> Result:
        if not self.treebank:
            raise Inapplicable("`linguistic` needs a CoNLL-U file; name one with --treebank")
        return linguistics.linguistic(subject, self.treebank)


def analyze(request: Request, subject: Subject, name: str, against: str | None) -> Result:
    other = subject.beside(against) if against else None
    result = {"run": name} | request.answer(subject, must_apply=True)
    if other:
        result["against"] = {"run": against} | request.answer(other, must_apply=False)
    return result


def sections(result: Result) -> Iterator[tuple[str, list[Table]]]:
    """A heading and tables for each analysis and model, and last the figures with intervals."""
    sides = [result, *filter(None, [result.get("against")])]
    summary: dict[str, Result] = {}
    for analysis in filter(result.__contains__, _TABLES):
        for side in sides:
            found = side[analysis]
            tables = (
                [Table(found["skipped"], {})] if "skipped" in found else _TABLES[analysis](found)
            )
            yield (
                "{analysis}: {run} ({kind}, step {step})".format(analysis=analysis, **side),
                tables,
            )
            for figure, estimate in found.get("summary", {}).items():
                summary.setdefault(figure, {})[side["run"]] = estimate
    if summary:
        yield "summary", [Table("With 95% intervals over the text", summary)]


def describe(result: Result) -> str:
    parts = ([f"== {heading} ==", *map(str, tables)] for heading, tables in sections(result))
    return "\n\n".join(text for part in parts for text in part)
