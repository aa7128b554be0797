"""`rayprh estimate`. It neither starts Ray nor changes the store."""

from pathlib import Path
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
)

if TYPE_CHECKING:
    from rayprh.engine.simulation.virtual_cluster import ClusterModel
    from rayprh.study.status import StudyStatus

Address = Annotated[
    str | None,
    typer.Option(
        help="`local`, or a cluster file. Default: the cluster of `ray up` if it is up, or else this "
        "machine; for a sweep too large for this machine, the cluster of the project's cluster.yaml."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the tables.")]
_UNLIMITED_FEATURE_GB = 1e9
_CORES_PER_GPU = 8


def _select_clusters(status: "StudyStatus", address: str | None) -> dict[str, "ClusterModel"]:
    """Return the clusters to simulate, by name. The first is the one on which `rayprh run` would run."""
    from rayprh.engine.capacity import count_local_cores, count_local_gpus
    from rayprh.engine.cluster.address import get_current_cluster_file, read_cluster_file
    from rayprh.engine.driver import RuntimeLimitError, check_estimated_runtime
    from rayprh.engine.simulation import virtual_cluster
    from rayprh.errors import InputError

    resources = status.study.sweep.resources
    if address not in (None, "local") and not str(address).endswith((".yaml", ".yml")):
        raise InputError("--address of `rayprh estimate` must be `local` or a cluster file (cluster.yaml)")
    if address != "local" and (path := Path(address) if address else get_current_cluster_file()):
        return {"cluster": virtual_cluster.parse_cluster_model(read_cluster_file(path))}
    core_count, gpu_count = resources.cpus or count_local_cores(), count_local_gpus()
    if resources.gpus and resources.gpus > gpu_count and (address == "local" or resources.gpus == 1):
        # A workstation with more GPUs than this machine has.
        gpu_count, core_count = resources.gpus, resources.cpus or _CORES_PER_GPU * resources.gpus
    local = {"local": virtual_cluster.create_local_cluster(core_count, gpu_count)}
    if address == "local" or resources.gpus in (0, 1):
        return local
    reference = {"cluster": virtual_cluster.create_reference_cluster(resources.gpus)}
    if not gpu_count:
        try:
            check_estimated_runtime(status, core_count)
        except RuntimeLimitError:
            return reference
    return reference if (resources.gpus or 0) > gpu_count else local | reference


def estimate(
    sweep: SweepArgument = None,
    preset: Preset = None,
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Simulate the pending jobs of a sweep, and print their count, storage, time and cost."""
    import dataclasses
    import json

    from rayprh.cli import printing
    from rayprh.engine.simulation.estimate import estimate_run, resolve_core_rate
    from rayprh.study.status import StudyStatus

    if address == "local":  # As in `rayprh run`, this overrides the bucket of a running cluster.
        storage = storage or str(output / "store")
    status = StudyStatus(open_study(sweep, preset, overrides, storage, output, must_resolve=False))
    clusters, estimates = _select_clusters(status, address), {}
    is_cpu_run = "local" in clusters and not clusters["local"].groups[0].gpus
    resources = resolve_core_rate(status.study.sweep.resources, measure=is_cpu_run)
    for name, cluster in clusters.items():
        target_status = status
        if (
            cluster.is_store_remote
            and status.study.store.filesystem.is_local
            and resources.feature_disk_gb is None
        ):
            # On the cluster's remote store, the default stores every feature.
            remote_overrides = [*(overrides or ()), f"resources.feature_disk_gb={_UNLIMITED_FEATURE_GB}"]
            target_status = StudyStatus(
                open_study(sweep, preset, remote_overrides, storage, output, must_resolve=False)
            )
        estimates[name] = estimate_run(target_status, resources, cluster)

    if as_json:
        target, fields = next(iter(estimates)), {name: dataclasses.asdict(e) for name, e in estimates.items()}
        prices = {name: value for name, value in resources if name.startswith("dollars_per")}
        assumptions = resources.rates.model_dump() | prices
        print(
            json.dumps(
                fields[target] | {"target": target, "targets": fields, "assumptions": assumptions}, indent=2
            )
        )
    else:
        printing.print_run_estimates(create_console(), status, resources, clusters, estimates)
