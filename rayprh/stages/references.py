"""Model-free representations: the true "state", and the proprio and action "inputs" that all models share."""

import numpy as np

from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import SampleSpec, read_sample_steps, write_vectors

PARTITION_COLUMNS = {"state": ("state",), "inputs": ("proprio", "action")}
# An additional constant coordinate of this size makes cosine order approximate Euclidean order.
_COORDINATE_OFFSET = 100.0


def compute_partitions(job: Job[SampleSpec], partitions: list[str], context: StageContext) -> None:
    """Store each of `partitions` as one layer, in which each dataset column has total variance 1."""
    from rayprh.metrics.features import standardize_columns

    steps = read_sample_steps(context.load_dataset(job.inputs["data"]), job.spec)
    for partition in partitions:
        blocks = [standardize_columns(steps[name]) for name in PARTITION_COLUMNS[partition]]
        blocks = [block / np.sqrt(max(1, block.shape[1])) for block in blocks]
        vectors = np.hstack([*blocks, np.full((len(steps["id"]), 1), _COORDINATE_OFFSET)])[None]
        write_vectors(context.get_artifact(job), partition, steps["id"], {"mean": vectors, "max": vectors})


STAGE = Stage("references", version=1, run=compute_partitions)
