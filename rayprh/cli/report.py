"""`rayprh report`."""

from pathlib import Path
from typing import Annotated

import typer

from rayprh.cli.options import (
    DEFAULT_OUTPUT,
    Output,
    Overrides,
    Preset,
    Storage,
    create_console,
    open_study,
)


def report(
    sweep: Annotated[
        str | None,
        typer.Argument(
            metavar="[SWEEP]", help="A sweep file, a preset, or a run directory such as runs/demo."
        ),
    ] = None,
    preset: Preset = None,
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Rebuild a report from the stored results of a complete or partial run."""
    from rayprh.cli.printing import print_results
    from rayprh.engine.publishing import publish_report, require_results_in_store
    from rayprh.report import build_report
    from rayprh.study.status import StudyStatus

    if sweep and (Path(sweep) / "data" / "run.json").is_file():
        build_report(run_directory := Path(sweep))
    else:
        study = open_study(sweep, preset, overrides, storage, output, must_resolve=False)
        run_directory = output / study.sweep.slug
        require_results_in_store(status := StudyStatus(study), run_directory)
        if archive := publish_report(status, run_directory, force=True):
            create_console().print(f"The earlier report is in {archive}")
    print_results(create_console(), run_directory)
