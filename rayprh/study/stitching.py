"""Stitching jobs: one trial per split depth and adapter width, then planning with each depth's best trial."""

from collections.abc import Mapping

from rayprh.config import Sweep
from rayprh.config.stitch import StitchId, require_valid_split
from rayprh.errors import InputError
from rayprh.stages import stitch
from rayprh.stages.job import Job
from rayprh.stages.stitch import StitchJobSpec
from rayprh.store.partition_names import format_epoch_name
from rayprh.study.graph import Graph
from rayprh.study.models import ModelJobs, estimate_training_cost
from rayprh.study.planning import add_plan_job, build_plan_spec


def _add_stitch(graph: Graph, sweep: Sweep, front: ModelJobs, back: ModelJobs, stitch_id: StitchId) -> None:
    env_data, epochs, control = front.env_data, sweep.stitch.epochs, stitch_id.control
    label = f"{env_data.env}/{stitch_id.name}" + (
        "" if front.seed == sweep.seeds[0] else f"/seed{front.seed}"
    )
    columns = {"model": stitch_id.name} | stitch_id._asdict()
    train_spec = sweep.train.build_spec(schedule_epochs=epochs)
    cost = estimate_training_cost(env_data, front.size, front.features, train_spec, epochs, copy_count=1)
    sources = {"front": front.weights, "back": back.weights}
    inputs = {"data": env_data.data, "features": front.features} | sources
    tags = front.job_tags._replace(model=stitch_id.name)
    trials = {}
    for width in [None] if control == "linear" else sorted(sweep.stitch.widths):
        spec = StitchJobSpec(
            windows=env_data.windows,
            front_partition=format_epoch_name(0 if control == "untrained_front" else front.epoch),
            back_partition=format_epoch_name(0 if control == "untrained_back" else back.epoch),
            depth=stitch_id.depth,
            width=width,
            epochs=epochs,
            train=train_spec,
            seed=front.seed,
            precision=sweep.precision,
            back_blocks=control != "no_back",
            checkpoint_seconds=sweep.train.checkpoint_seconds,
        )
        role = f"width{width or 0}"
        trials[role] = graph.add(
            Job(stitch.STAGE, f"{label}/{role}", spec, ("trial",), inputs, cost, tags=tags)
        )
        graph.register_table_rows("stitch_trials", trials[role], front.tags | columns | {"width": width or 0})
    if env_data.simulator:
        plan_spec = build_plan_spec(sweep, front, None, env_data.config.alpha)
        add_plan_job(graph, sweep, front, plan_spec, label, trials | sources, role="stitch", **columns)


def _require_compatible(front: ModelJobs, back: ModelJobs, stitch_id: StitchId) -> None:
    front_size, back_size = front.size.encoder, back.size.encoder
    if front_size.tokens != back_size.tokens and not (front_size.is_estimated or back_size.is_estimated):
        raise InputError(
            f"cannot stitch {front.name} and {back.name}: "
            f"their token counts differ ({front_size.tokens} and {back_size.tokens})"
        )
    if not (front.size.spec.is_plugin or back.size.spec.is_plugin):  # A plugin chooses its block count.
        require_valid_split(stitch_id.depth, front.size.spec.depth, back.size.spec.depth, stitch_id.name)


def add_stitches(graph: Graph, sweep: Sweep, env: str, models: Mapping[str, ModelJobs]) -> None:
    """Add the stitches of `env` between `models`, which are those of one seed, by name.

    A pair is skipped if `models` lacks one of its members: an imported model has the first seed only.

    Raises:
        InputError: The models of a pair differ in token count, or a split depth is out of range.
    """
    for stitch_id in sweep.get_stitch_ids(env):
        if stitch_id.front in models and stitch_id.back in models:
            front, back = models[stitch_id.front], models[stitch_id.back]
            _require_compatible(front, back, stitch_id)
            _add_stitch(graph, sweep, front, back, stitch_id)
