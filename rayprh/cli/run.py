"""`rayprh run`."""

from typing import TYPE_CHECKING, Annotated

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
    resolve_sweep_arguments,
)

if TYPE_CHECKING:
    from rayprh.study import Study
    from rayprh.study.status import StudyStatus

Address = Annotated[
    str | None,
    typer.Option(
        envvar="RAY_ADDRESS",
        help="`local`, a cluster file, a Jobs URL, `auto` or HOST:PORT. "
        "Default: the cluster of `ray up` if it is up, or else `local`.",
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print every line of the log file.")]
ArchiveName = Annotated[
    str | None, typer.Option("--archive", hidden=True, help="The name of a submitted job's report archive.")
]


def _check_local_runtime(study: "Study") -> None:
    """Print the estimate and raise `RuntimeLimitError` if this machine is too slow for `study`."""
    from rayprh.cli.printing import print_estimate
    from rayprh.engine.capacity import count_local_cores, has_local_gpu
    from rayprh.engine.driver import RuntimeLimitError, check_estimated_runtime
    from rayprh.study.status import StudyStatus

    status, core_count = StudyStatus(study), study.sweep.resources.cpus or count_local_cores()
    try:
        check_estimated_runtime(status, core_count)
    except RuntimeLimitError:
        if not has_local_gpu():
            print_estimate(create_console(), status, core_count)
            raise


def _print_outcome(status: "StudyStatus") -> None:
    """Print the stopped and failed jobs, and exit with status 1 if a job is still pending."""
    console = create_console()
    if status.stopped:
        console.print(f"Early stopping ended or skipped {len(status.stopped)} jobs. See `rayprh status`.")
    if not status.pending:
        return
    for job, failure in status.read_failures().items():
        console.print(f"FAILED {job}: {failure['cause']}")
    console.print(f"{len(status.pending)} jobs are not done, and the report marks them. See `rayprh status`.")
    raise typer.Exit(1)


def run(
    sweep: SweepArgument = None,
    preset: Preset = None,
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
    address: Address = None,
    verbose: Verbose = False,
    archive_name: ArchiveName = None,
) -> None:
    """Compute a sweep's missing results, and write its report."""
    from rayprh.cli.printing import print_idle_costs, print_results
    from rayprh.config.loading import get_base_directory
    from rayprh.engine.cluster.address import JobsCluster, resolve_execution_target
    from rayprh.engine.cluster.store_location import resolve_store_location
    from rayprh.engine.cluster.submission import check_storage, run_as_job, run_submitted_study
    from rayprh.engine.driver import run_study
    from rayprh.study.status import StudyStatus

    target, console = resolve_execution_target(address), create_console()
    storage = str(resolve_store_location(storage, output, address))
    if isinstance(target, JobsCluster):
        check_storage(storage, target)
    if target is None:
        _check_local_runtime(open_study(sweep, preset, overrides, storage, output, must_resolve=False))
    study = open_study(sweep, preset, overrides, storage, output)
    run_directory = output / study.sweep.slug

    if isinstance(target, JobsCluster):
        base_directory = get_base_directory(resolve_sweep_arguments(sweep, preset)[0])
        result = run_as_job(StudyStatus(study), base_directory, target, run_directory, console, verbose)
        if result.has_report:
            print_results(console, run_directory)
        if target.file:
            print_idle_costs(console, study)
        raise typer.Exit(result.exit_code)
    if archive_name:
        status = run_submitted_study(study, archive_name, run_directory, console, verbose)
    else:
        status = run_study(study, run_directory, address=target, console=console, verbose=verbose)
        print_results(console, run_directory)
    _print_outcome(status)
