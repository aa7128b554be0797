"""Linear probes of the next state from each layer. A partition is a partition of `inputs["vectors"]`."""

from rayprh.config.base import Pooling, Spec
from rayprh.stages.context import StageContext
from rayprh.stages.estimate_rows import format_estimate, write_rows
from rayprh.stages.hidden import ENCODER_PARTITION
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import Vectors, read_sample_steps


class ProbeJobSpec(Spec):
    """`pooling` selects the probed vectors."""

    pooling: Pooling


def compute_partitions(job: Job[ProbeJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store the `probes` table rows. Proprio is the target for a dataset without states."""
    from rayprh.metrics.probes import estimate_probe_scores

    vectors_job = job.inputs["vectors"]
    steps = read_sample_steps(context.load_dataset(job.inputs["data"]), vectors_job.spec)
    name = "state" if "state" in steps else "proprio"
    targets = {"next_state": steps[f"next_{name}"], "state_change": steps[f"next_{name}"] - steps[name]}
    for partition in partitions:
        vectors = Vectors(context.get_artifact(vectors_job), partition)
        first_layer = 0 if partition == ENCODER_PARTITION else 1
        rows = [
            {"layer": layer, "target": target} | format_estimate(estimate, -float("inf"), 1)
            for layer, features in enumerate(vectors.get_layers(job.spec.pooling), start=first_layer)
            for target, estimate in estimate_probe_scores(features, targets, vectors.episodes).items()
        ]
        write_rows(context.get_artifact(job), partition, rows, vectors.episodes)


STAGE = Stage("probe", version=1, run=compute_partitions, partitions_per_item=None)
