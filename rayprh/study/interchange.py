"""The interchange test jobs: one for each stitched pair and seed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rayprh.stages import interchange
from rayprh.stages.interchange import InterchangeJobSpec
from rayprh.stages.job import Job, PartitionTags
from rayprh.study.models import ModelJobs
from rayprh.study.representations import RepresentationBuilder, get_final_partition, list_checkpoints


def _add_interchange_test(
    builder: RepresentationBuilder,
    front: ModelJobs,
    back: ModelJobs,
    shuffled_front: ModelJobs | None,
    depths: Sequence[int],
) -> None:
    env_data = builder.env_data
    inputs = {
        "data": env_data.data,
        "front_features": front.features,
        "back_features": back.features,
        "front": front.weights,
        "back": back.weights,
    }
    controls = [("untrained", "front", name) for name in list_checkpoints(front, 0)[:-1]]
    if shuffled_front:
        inputs["shuffled_front"] = shuffled_front.weights
        controls.append(("shuffled_actions", "shuffled_front", get_final_partition(shuffled_front)))
    spec = InterchangeJobSpec(
        **dict(builder.sample_spec),
        precision=builder.sweep.precision,
        front_partition=get_final_partition(front),
        back_partition=get_final_partition(back),
        controls=tuple(controls),
    )
    # In units of one pass over the samples. A pass to the split depth, or from it, counts as half.
    pass_count = 5 + 2 * len(controls) + len(depths) * (5 + len(controls)) // 2
    partitions = {f"depth-{depth}": PartitionTags(depth) for depth in depths}
    job = builder.graph.add(
        Job(
            interchange.STAGE,
            f"{env_data.env}/{front.name}+{back.name}/seed{front.seed}",
            spec,
            tuple(partitions),
            inputs,
            back.size.estimate_hidden_state_cost(builder.sample_count, pass_count)._replace(
                disk_bytes=1e4 * len(depths)
            ),
            tags=front.job_tags,
            partition_tags=partitions,
        )
    )
    builder.graph.register_table_rows(
        "interchange",
        job,
        {"env": env_data.env, "front": front.name, "back": back.name, "seed": front.seed},
        {name: {"depth": tags.number} for name, tags in partitions.items()},
    )


def add_interchange_tests(
    builder: RepresentationBuilder,
    models: Sequence[ModelJobs],
    shuffled_models: Mapping[ModelJobs, ModelJobs],
) -> None:
    """Test each pair and depth of `stitch` at every seed. `shuffled_models` maps a model to its control."""
    depths: dict[tuple[str, str], list[int]] = defaultdict(list)
    for stitch_id in builder.sweep.get_stitch_ids(builder.env_data.env):
        if stitch_id.control == "none":
            depths[stitch_id.front, stitch_id.back].append(stitch_id.depth)
    for front in models:
        for back in models:
            if front.seed == back.seed and (pair_depths := depths.get((front.name, back.name))):
                _add_interchange_test(
                    builder, front, back, shuffled_models.get(front), sorted(set(pair_depths))
                )
