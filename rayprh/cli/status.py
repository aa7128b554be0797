"""`rayprh status`."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import typer

from rayprh.cli.options import (
    DEFAULT_OUTPUT,
    Output,
    Overrides,
    Preset,
    Storage,
    SweepArgument,
    create_console,
    open_study,
)

_MAX_LISTED_JOBS = 15


def status(
    sweep: SweepArgument = None,
    preset: Preset = None,
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
    list_all: Annotated[bool, typer.Option("--all", help="List every pending job.")] = False,
) -> None:
    """Print the job counts by stage, the error of each failed job, and why each job is pending."""
    from rayprh.cli.printing import print_table
    from rayprh.engine.log_files import write_failure_log
    from rayprh.stages.job import Job
    from rayprh.study.status import StudyStatus

    study = open_study(sweep, preset, overrides, storage, output, must_resolve=False)
    study_status, console = StudyStatus(study), create_console()
    failures, reasons = study_status.read_failures(), study_status.explain_pending()
    # Each job is counted in the last of these columns that lists it.
    columns: dict[str, Iterable[Job]] = {
        "done": study.jobs,
        "to do": study_status.pending,
        "failed": failures,
    }
    columns |= {"stopped": study_status.stopped} if study_status.stopped else {}
    column_by_job = {job: name for name, jobs in columns.items() for job in jobs}
    counts = Counter((job.stage.name, name) for job, name in column_by_job.items())
    stages = dict.fromkeys(job.stage.name for job in study.jobs)
    console.print(f"{study.sweep.name}, in {study.store}")
    print_table(
        console,
        ["stage", *columns],
        ([stage, *(counts[stage, name] for name in columns)] for stage in stages),
    )
    for job, stop_reason in study_status.stopped.items():
        if list_all or not any(dependency in study_status.stopped for dependency in job.dependencies):
            console.print(f"{job}: {stop_reason}")
    for job, failure in failures.items():
        log_path = write_failure_log(output / study.sweep.slug, job, failure["log"])
        console.print(f"FAILED {job}: {failure['cause']}\n  log: {log_path}")
    # Jobs with changed settings are sorted first, because they invalidate their dependents.
    jobs = sorted(reasons, key=lambda job: not reasons[job].startswith("changed ") or "input" in reasons[job])
    for job in jobs if list_all else jobs[:_MAX_LISTED_JOBS]:
        console.print(f"{job}: {reasons[job]}")
    if len(jobs) > _MAX_LISTED_JOBS and not list_all:
        console.print(f"... and {len(jobs) - _MAX_LISTED_JOBS} more (--all lists them)")
    if not jobs:
        console.print("Nothing is left to compute.")
