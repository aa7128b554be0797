"""The two-dimensional Laplacian eigenmap of one layer's hidden states. A partition is a checkpoint."""

import numpy as np

from rayprh.config.base import Pooling, Spec
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import Vectors, read_sample_steps
from rayprh.store.parquet import to_parquet


class EigenmapJobSpec(Spec):
    """The layer (1-based, at most the last), neighbor count and pooling of an eigenmap."""

    layer: int = 3
    k: int = 10
    pooling: Pooling


def compute_partitions(job: Job[EigenmapJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store the `eigenmaps` table rows, with the first two coordinates of each sample's state, if known."""
    from rayprh.metrics import count_components, eigenmap

    vectors_job = job.inputs["vectors"]
    steps = read_sample_steps(context.load_dataset(vectors_job.inputs["data"]), vectors_job.spec)
    coordinates = steps["state"].T[:2] if "state" in steps else np.empty((0, 0))
    state_columns = {f"state_{index}": values.copy() for index, values in enumerate(coordinates)}
    for partition in partitions:
        vectors = Vectors(context.get_artifact(vectors_job), partition)
        layers, sample_count = vectors.get_layers(job.spec.pooling), len(vectors.ids)
        layer, k = min(job.spec.layer, len(layers)), min(job.spec.k, sample_count - 1)
        x, y = eigenmap(layers[layer - 1], k).T.copy()
        columns = {
            "id": vectors.ids,
            "x": x,
            "y": y,
            "layer": np.full(sample_count, layer),
            "components": np.full(sample_count, count_components(layers[layer - 1], k)),
        }
        context.get_artifact(job).write(partition, {"rows.parquet": to_parquet(columns | state_columns)})


STAGE = Stage("eigenmap", version=1, run=compute_partitions, partitions_per_item=8)
