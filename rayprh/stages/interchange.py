"""The interchange test of one front model and one back model. A partition is one split depth."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rayprh.config.base import Precision
from rayprh.stages.context import StageContext
from rayprh.stages.estimate_rows import format_estimate, write_rows
from rayprh.stages.hidden import load_eager_model
from rayprh.stages.job import Job, Stage
from rayprh.stages.samples import (
    SampleSpec,
    ShardSamples,
    get_episodes,
    get_sample_ids,
    iterate_sample_batches,
    select_samples,
)

if TYPE_CHECKING:
    from rayprh.metrics import PairedWindows


class InterchangeJobSpec(SampleSpec):
    """The map is fitted on `samples` training windows and evaluated on the held-out samples.

    Attributes:
        front_partition: The checkpoint of `inputs["front"]`.
        back_partition: The checkpoint of `inputs["back"]`.
        controls: For each control front, its condition name, role in `inputs` and checkpoint.
    """

    precision: Precision
    front_partition: str
    back_partition: str
    controls: tuple[tuple[str, str, str], ...]


def compute_partitions(job: Job[InterchangeJobSpec], partitions: list[str], context: StageContext) -> None:
    """Store the `interchange` table rows of each depth in `partitions`."""
    from rayprh.kernels import autocast
    from rayprh.metrics import PairedWindows, compute_interchange
    from rayprh.stages.features import FeatureLoader

    spec, inputs = job.spec, job.inputs
    loaders = [FeatureLoader(inputs[f"{role}_features"], spec.windows, context) for role in ("front", "back")]
    dataset = loaders[0].dataset

    def iterate_windows(selection: list[ShardSamples]) -> Iterator["PairedWindows"]:
        for front, back in zip(
            *(iterate_sample_batches(loader, selection) for loader in loaders), strict=True
        ):
            yield PairedWindows(front.visual, back.visual, back.proprio, back.actions)

    held_out = select_samples(dataset, spec)
    episodes = get_episodes(get_sample_ids(held_out))
    front = load_eager_model(inputs["front"], spec.front_partition, context)
    back = load_eager_model(inputs["back"], spec.back_partition, context)
    controls = {
        name: load_eager_model(inputs[role], checkpoint, context) for name, role, checkpoint in spec.controls
    }
    with autocast(context.device, spec.precision):
        scores = compute_interchange(
            front,
            back,
            iterate_windows(select_samples(dataset, spec, "train")),
            iterate_windows(held_out),
            depths=[job.get_number(partition) for partition in partitions],
            episodes=episodes,
            controls=controls,
        )
    for partition in partitions:
        rows = [
            {"condition": condition} | format_estimate(estimate, -float("inf"), 1)
            for condition, estimate in scores[job.get_number(partition)].items()
        ]
        write_rows(context.get_artifact(job), partition, rows, episodes)


STAGE = Stage("interchange", version=1, run=compute_partitions, partitions_per_item=None, startup_seconds=2.0)
