"""The `rayprh` command. Each command defers its imports until it runs, so that --help is fast."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from rayprh import __version__
from rayprh.cli import (
    align,
    check,
    config,
    delete,
    estimate,
    export,
    import_,
    list_,
    prune,
    report,
    run,
    status,
)
from rayprh.errors import InputError, RayprhError
from rayprh.gc_tuning import defer_full_collections

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    *(run.run, estimate.estimate, status.status, report.report, config.config, check.check),
    *(align.align, import_.import_, list_.list_, export.export, delete.delete, prune.prune),
):
    app.command(command.__name__.rstrip("_"))(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rayprh {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train world models on frozen encoders, plan with them, compare them and stitch them."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, by default the process's, and exit: 2 for bad input, 1 on failure."""
    defer_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot encode must not raise.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="rayprh")
    except (RayprhError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
