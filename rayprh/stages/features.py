"""Open the features of an encode job, for the stages that read them."""

import numpy as np
import torch

from rayprh.config.environment import WindowSpec
from rayprh.data.feature_loader import ShardFeatureLoader
from rayprh.stages.context import StageContext
from rayprh.stages.encode import EncodeJobSpec, encode_shard
from rayprh.stages.job import Job


class FeatureLoader(ShardFeatureLoader):
    """The features of `job`: its partitions are the stored shards, and its encoder computes the others."""

    def __init__(self, job: Job[EncodeJobSpec], windows: WindowSpec, context: StageContext) -> None:
        self.job = job
        dataset = context.load_dataset(job.inputs["data"])
        # Loading an encoder uses the global random generator, so a background thread must not do it.
        is_complete = len(job.partitions) == len(dataset.shards)
        encoder = None if is_complete else context.load_encoder(job.spec.encoder, job.spec.precision)

        def encode_features(shard: str) -> np.ndarray:
            assert encoder is not None
            return torch.cat([batch.cpu() for batch in encode_shard(encoder, dataset, shard)]).numpy()

        artifact = context.get_artifact(job)
        super().__init__(dataset, artifact, job.partitions, encode_features, windows, context.device)
