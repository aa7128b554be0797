"""Tables and summaries for the terminal."""

import csv
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from rayprh.config import Resources
    from rayprh.engine.simulation.estimate import RunEstimate
    from rayprh.engine.simulation.virtual_cluster import ClusterModel
    from rayprh.study import Study
    from rayprh.study.status import StudyStatus


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `header`, followed by a blank line."""
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table, "")


def print_results(console: Console, run_directory: Path) -> None:
    """Print the planning table of the report in `run_directory`, and the report's path."""

    def format_number(text: str | None) -> str:
        return f"{float(text):.2f}" if text else ""

    def format_row(row: dict[str, str]) -> list[str]:
        interval = f" ({format_number(row['low'])}-{format_number(row['high'])})" if row["low"] else ""
        scores = [format_number(row[name]) for name in ("success_rate", "success_rate_alpha0", "distance")]
        return [row["env"], row["model"], scores[0] + interval, *scores[1:], row["planner"]]

    path = run_directory / "tables" / "planning.csv"
    if path.is_file():
        with path.open(encoding="utf-8", newline="") as file:
            rows = [format_row(row) for row in csv.DictReader(file)]
        if rows:
            print_table(
                console, ["world", "model", "success (95%)", "alpha = 0", "distance", "planner"], rows
            )
    console.print(f"Report: {run_directory / 'report.html'}")


def print_idle_costs(console: Console, study: "Study") -> None:
    """Print the monthly cost of the idle head node and the store of `study`, and the cleanup commands."""
    from rayprh.engine.simulation.estimate import HOURS_PER_MONTH

    resources = study.sweep.resources
    console.print(
        f"The head node costs about ${resources.dollars_per_head_hour * HOURS_PER_MONTH:,.0f} a month "
        "until you run `ray down cluster.yaml`."
    )
    if not study.store.filesystem.is_local:
        gigabytes = sum(job.cost.disk_bytes for job in study.jobs) / 1e9
        dollars = gigabytes * resources.dollars_per_gb_month
        console.print(
            f"This sweep stores about {gigabytes:,.0f} GB in {study.store}, at ${dollars:,.0f} a month. "
            "`rayprh prune --features --delete` deletes the features, which can be computed again."
        )


def _print_stages(console: Console, estimate: "RunEstimate") -> None:
    from rayprh.engine.simulation.estimate import StageEstimate

    total = StageEstimate(*map(sum, zip(*map(dataclasses.astuple, estimate.stages.values()), strict=True)))
    rows = (
        [name, s.jobs, s.cached, *(f"{x:,.2f}" for x in (s.disk_bytes / 1e9, s.core_hours, s.gpu_hours))]
        for name, s in (*estimate.stages.items(), ("total", total))
    )
    print_table(console, ["stage", "jobs", "cached", "disk GB", "core-hours", "GPU-hours"], rows)


def _describe_run(estimate: "RunEstimate", cluster: "ClusterModel", resources: "Resources") -> str:
    from rayprh.engine.capacity import Capacity
    from rayprh.engine.progress import format_duration

    capacity = Capacity.from_node_groups(cluster.groups, resources)
    location = "a cluster of up to" if cluster.is_autoscaled else "one machine with"
    workers = f"{capacity.gpus} GPU{'s' * (capacity.gpus > 1)}" if capacity.gpus else f"{capacity.cpus} cores"
    lines = [f"On {location} {workers}: about {format_duration(estimate.wall_hours * 3600)}."]
    milestones = {
        "first planning result": estimate.first_result_hours,
        "main results": estimate.main_results_hours,
    }
    lines += [
        f"  {name} after {format_duration(hours * 3600)}" for name, hours in milestones.items() if hours
    ]
    if cluster.is_autoscaled:
        lines.append(
            f"  {estimate.gpu_hours:,.1f} GPU-hours billed\n"
            f"  ${estimate.dollars:,.2f} in total, of which workers ${estimate.worker_dollars:,.2f} "
            f"and the head node ${estimate.head_dollars:,.2f}\n"
            f"  {estimate.disk_bytes / 1e9:,.1f} GB in S3, "
            f"at ${estimate.storage_dollars_per_month:,.2f} a month"
        )
    if (
        resources.max_dollars is not None
        and estimate.worker_dollars + estimate.head_dollars > resources.max_dollars
    ):
        lines.append(
            f"  resources.max_dollars ({resources.max_dollars:g}) will stop the run before it finishes"
        )
    return "\n".join(lines)


def _describe_assumptions(resources: "Resources") -> str:
    rates = resources.rates
    assumptions = [
        f"{rates.core_gflops:.0f} GFLOP/s a core",
        f"{rates.gpu_tflops:g} TFLOP/s a GPU",
        f"S3 at {rates.s3_stream_mb_per_second:g} MB/s a stream",
        f"{rates.s3_latency_seconds * 1e3:g} ms a request",
        f"network at {rates.network_gbit_per_second:g} Gbit/s a GPU",
        f"disk at {rates.disk_mb_per_second:g} MB/s a GPU",
        f"all-reduce at {rates.all_reduce_gb_per_second:g} GB/s",
        f"DDP efficiency {rates.ddp_efficiency:g}",
        f"{rates.node_startup_seconds:g} s to start a node",
        f"{rates.interruptions_per_node_day:g} interruptions a node-day",
    ]
    prices = [
        f"${resources.dollars_per_gpu_hour:g} a GPU-hour",
        f"${resources.dollars_per_cpu_hour:g} a core-hour",
        f"${resources.dollars_per_head_hour:g} an hour for the head node",
        f"${resources.dollars_per_gb_month:g} a GB-month",
    ]
    return (
        f"Assumed rates (resources.rates): {', '.join(assumptions)}.\n"
        f"Assumed prices (resources.dollars_per_*): {', '.join(prices)}."
    )


def print_run_estimates(
    console: Console,
    status: "StudyStatus",
    resources: "Resources",
    clusters: Mapping[str, "ClusterModel"],
    estimates: Mapping[str, "RunEstimate"],
) -> None:
    """Print the stages of the first of `estimates`, a summary of each, and the assumed rates.

    `clusters` and `estimates` have the same keys. `resources` must have `rates.core_gflops` set.
    """
    from rayprh.study.preflight import get_free_disk_bytes

    first_estimate = next(iter(estimates.values()))
    _print_stages(console, first_estimate)
    for name, estimate in estimates.items():
        console.print(_describe_run(estimate, clusters[name], resources))
        if not clusters[name].is_autoscaled and (free_bytes := get_free_disk_bytes(status)) is not None:
            console.print(
                f"  {estimate.disk_bytes / 1e9:,.1f} GB in {status.study.store}, "
                f"which has {free_bytes / 1e9:,.0f} GB free"
            )
    console.print(f"Compute: {first_estimate.total_flops:.2e} FLOPs.\n{_describe_assumptions(resources)}")


def print_estimate(console: Console, status: "StudyStatus", core_count: int) -> None:
    """Print the reference cluster's estimate for a study that is too large for `core_count` cores."""
    from rayprh.engine.simulation.estimate import estimate_run, resolve_core_rate
    from rayprh.engine.simulation.virtual_cluster import create_reference_cluster

    resources = resolve_core_rate(status.study.sweep.resources, measure=False)
    cluster = create_reference_cluster(resources.gpus)
    estimate = estimate_run(status, resources, cluster)
    console.print(f"This sweep is too large for {core_count} cores. Its estimate for a cluster:")
    print_run_estimates(console, status, resources, {"cluster": cluster}, {"cluster": estimate})
