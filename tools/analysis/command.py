"""`slotstack analyze` runs some analyses on one model, or on two side by side."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...trainer.errors import JobError
from ..reporting.tables import Table
from . import ANALYSES, module_of
from .subject import Inapplicable, Result, Subject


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
        """Run the analyses. One that does not apply to this model says why under `skipped`."""
        found: Result = {}
        prompts = None if self.old is None or self.new is None else (self.old, self.new)
        options = {"treebank": self.treebank, "prompts": prompts, "known": found}
        # The user's file is read first, as it may be faulty.
        every = sorted(ANALYSES, key=lambda name: "treebank" not in ANALYSES[name])
        for name in every if self.analysis == "all" else [self.analysis]:
            try:
                taken = {option: options[option] for option in ANALYSES[name][1:]}
                found[name] = getattr(module_of(name), name)(subject, **taken)
            except Inapplicable as reason:
                if must_apply and self.analysis != "all":
                    raise
                found[name] = {"skipped": str(reason)}
        return {"kind": subject.model.config.kind, "step": subject.step, **found}


def analyze(request: Request, subject: Subject, name: str, against: str | None) -> Result:
    other = subject.beside(against) if against else None
    result = {"run": name} | request.answer(subject, must_apply=True)
    if other:
        result["against"] = {"run": against} | request.answer(other, must_apply=False)
    return result


def sections(result: Result) -> Iterator[tuple[str, list[Table]]]:
    """Yield a heading and tables for each analysis and model, and last the summary."""
    sides = [result, *filter(None, [result.get("against")])]
    summary: dict[str, Result] = {}
    for analysis in filter(result.__contains__, ANALYSES):
        for side in sides:
            found = side[analysis]
            if "skipped" in found:
                tables = [Table(found["skipped"], {})]
            else:
                tables = module_of(analysis).tables(found)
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
