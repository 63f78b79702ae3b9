"""The `slotstack` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
from typing import Annotated, Any

import typer

from ..trainer.errors import EXPLAINED, exit_code

app = typer.Typer(
    help="Train the Delta Slot-Stack on GPUs that can vanish at any minute.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobName = Annotated[str, typer.Argument(metavar="JOB", help="A YAML file or a shipped job's name.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder: a path or an fsspec URL.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Nproc = Annotated[int | None, typer.Option(min=1, help="Ranks. Default: one for each GPU.")]
Step = Annotated[int | None, typer.Option(help="The checkpoint's step. Default: the newest.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show(result: dict[str, Any], text: str, as_json: bool) -> None:
    typer.echo(json.dumps(result, indent=1) if as_json else text)


@app.command()
def train(job: JobName, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Start a run, or resume it."""
    from ..trainer.job_file import load_job
    from ..trainer.launch import run_rank
    from .spawn import rank_count, spawn

    load_job(job, overrides or ())  # a mistake shows before any rank starts
    if (ranks := rank_count(nproc)) == 1:
        run_rank(job, overrides or ())
    raise typer.Exit(spawn("slotstack.trainer.launch", [job, *(overrides or ())], ranks))


@app.command()
def export(
    run: Run,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Step = None,
) -> None:
    """Write a run's model and tokenizer, for slotstack.model.load."""
    from .export import export_run

    typer.echo(f"exported step {export_run(run, folder, step)} to {folder}")


def main() -> None:
    try:
        app()
    except EXPLAINED as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(exit_code(error))
