"""The dataset job of each environment: collected, imported, subsampled or replayed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rayprh.config import SimulatorSpec
from rayprh.config.base import Spec
from rayprh.config.builtin_encoders import PLUGIN_PATTERN
from rayprh.config.builtin_envs import DEFAULT_DATA_POLICY
from rayprh.config.environment import SIMULATOR_SETTINGS, EnvConfig, WindowSpec
from rayprh.data.demonstrations import DEMONSTRATIONS, is_url
from rayprh.data.sharding import count_frames, count_held_out
from rayprh.errors import InputError
from rayprh.plugins import resolve_plugin
from rayprh.stages import collect, demonstrations, replay, subset
from rayprh.stages.context import StageContext
from rayprh.stages.job import IMPORTED_DATASET, CostEstimate, Job, JobTags
from rayprh.store import Store
from rayprh.study import cost_model
from rayprh.study.graph import Graph

MAX_STEPS = 200_000_000
_COPY_SECONDS_PER_SHARD = 0.05

type ShardLengths = dict[str, list[int]]  # The episode lengths of each shard.


def read_import_record(store: Store, kind: str, name: str) -> dict[str, Any]:
    """Return the record of the "dataset" or "checkpoint" `name`. Raises `InputError` if there is none."""
    if (record := store.read_record(kind, name)) is None:
        names = ", ".join(store.list_names(kind)) or "none"
        raise InputError(
            f"no {kind} {name!r} has been imported into {store} (it has: {names}); see `rayprh import`"
        )
    return record


def resolve_simulator(reference: str, directory: Path, data_policy: str | None = None) -> SimulatorSpec:
    """Return the spec of a built-in name, a Gymnasium ID, or FILE.py:CLASS relative to `directory`.

    Raises:
        InputError: The plugin cannot be loaded.
    """
    data_policy = None if data_policy == DEFAULT_DATA_POLICY else data_policy
    if not PLUGIN_PATTERN.fullmatch(reference):
        return SimulatorSpec(name=reference, data_policy=data_policy)
    plugin = resolve_plugin(reference, directory)
    return SimulatorSpec(
        name=plugin.name,
        code=plugin.code,
        dependencies=plugin.dependency_digest,
        plugin=plugin,
        data_policy=data_policy,
    )


@dataclass(frozen=True)
class EnvData:
    """An environment of a study, with its dataset.

    Attributes:
        env: The environment's name in the sweep.
        config: Its settings.
        simulator: None if the environment has no simulator, which disables planning.
        data: The job that provides the episodes.
        lengths: The episode lengths of each shard.
        frame_stride: The number of steps between stored frames.
        has_state: Whether the episodes have simulator states.
        action_scale: The factor that the import applied to the actions; None for simulated episodes.
        frame_shape: The (height, width) of imported frames; None for simulated ones, which are square.
    """

    env: str
    config: EnvConfig
    simulator: SimulatorSpec | None
    data: Job
    lengths: ShardLengths
    frame_stride: int
    has_state: bool = True
    action_scale: float | None = None
    frame_shape: tuple[int, int] | None = None

    @property
    def windows(self) -> WindowSpec:
        """The training window."""
        return WindowSpec(history=self.config.history, frameskip=self.config.frameskip)

    @property
    def whole_frame(self) -> bool:
        """Whether encoders must resize non-square frames instead of cropping them."""
        return len(set(self.frame_shape or ())) > 1 and not self.config.center_crop

    def count_frames(self, shard: str) -> int:
        """Return the number of stored frames in `shard`."""
        return sum(count_frames(length, self.frame_stride) for length in self.lengths[shard])

    def count_frames_outside(self, shards: tuple[str, ...]) -> int:
        """Return the number of stored frames in all other shards than `shards`."""
        return sum(map(self.count_frames, self.lengths.keys() - set(shards)))

    def count_windows(self, split: str) -> int:
        """Return the number of training windows in `split`, "train" or "val"."""
        windows = self.windows
        shards = (lengths for shard, lengths in self.lengths.items() if shard.startswith(split))
        return sum(
            windows.count_windows(length, self.frame_stride) for lengths in shards for length in lengths
        )


class _Source(NamedTuple):
    """A dataset from which another is derived."""

    job: Job
    lengths: ShardLengths

    def plan_lengths(self, spec: subset.SubsetJobSpec) -> ShardLengths:
        plan = spec.plan_shards(self.lengths)
        return {shard: [episode.length for episode in episodes] for shard, episodes in plan.items()}


def _require_step_limit(env: str, step_count: int) -> None:
    if step_count > MAX_STEPS:
        raise InputError(f"worlds.{env} requires {step_count:,} steps; the limit is {MAX_STEPS:,}")


def _estimate_simulation(simulator: SimulatorSpec, lengths: ShardLengths, frame_stride: int) -> CostEstimate:
    step_count = sum(map(sum, lengths.values()))
    return cost_model.estimate_simulation_cost(simulator.name, step_count, step_count // frame_stride)


def _add_collection(graph: Graph, env: str, config: EnvConfig, simulator: SimulatorSpec) -> EnvData:
    sizes = config.model_dump(include={"episodes", "steps", "frame_stride", "held_out"})
    spec = collect.CollectJobSpec(simulator=simulator, **sizes)
    _require_step_limit(env, spec.episodes * spec.steps)
    lengths = {shard: [spec.steps] * len(episodes) for shard, episodes in spec.shards.items()}
    cost = _estimate_simulation(simulator, lengths, spec.frame_stride)
    job = Job(collect.STAGE, env, spec, tuple(lengths), cost=cost, tags=JobTags(env))
    return EnvData(env, config, simulator, graph.add(job), lengths, spec.frame_stride)


def _add_import(graph: Graph, env: str, config: EnvConfig, record: Mapping[str, Any]) -> _Source:
    if config.held_out is not None and record.get("is_split_fixed"):
        raise InputError(
            f"worlds.{env}.held_out does not apply to a dataset with a published split; remove it"
        )
    lengths = record["lengths"]
    job: Job = Job(
        IMPORTED_DATASET, env, Spec(), tuple(lengths), tags=JobTags(env), imported_key=record["key"]
    )
    return _Source(graph.add(job), lengths)


def _read_frame_shape(store: Store, record: Mapping[str, Any]) -> tuple[int, int]:
    if "frame_shape" in record:
        return tuple(record["frame_shape"])
    from rayprh.data.episodes import Dataset  # Release 0.1 did not record the shape.

    shard = min(record["lengths"], key=lambda shard: sum(record["lengths"][shard]))
    return Dataset(store.get_artifact("dataset", record["key"]), [shard]).read_frame_shape(shard)


def _add_imported_data(
    graph: Graph, env: str, config: EnvConfig, simulator: SimulatorSpec | None, store: Store
) -> EnvData:
    record = read_import_record(store, "dataset", str(config.data))
    if reason := record.get("unfit_simulators", {}).get(config.simulator):
        raise InputError(
            f"the data {config.data!r} is incompatible with the simulator {config.simulator}: {reason}. "
            f"To train and align without planning, set worlds.{env}.simulator to null."
        )
    source, stored_stride = _add_import(graph, env, config, record), record["frame_stride"]
    for name in ("frameskip", "frame_stride"):
        if (getattr(config, name) or stored_stride) % stored_stride:
            raise InputError(
                f"worlds.{env}.{name} must be a multiple of the data's frame stride, {stored_stride}"
            )
    all_lengths = [length for lengths in source.lengths.values() for length in lengths]
    if (config.episodes or 0) > len(all_lengths):
        raise InputError(
            f"worlds.{env}.episodes is {config.episodes}, but {config.data!r} has {len(all_lengths)}"
        )
    spec = subset.SubsetJobSpec(
        episodes=config.episodes or len(all_lengths),
        steps=config.steps if (config.steps or 0) < max(all_lengths) else None,
        frame_stride=config.frame_stride or stored_stride,
        held_out=config.held_out,
    )
    job, lengths = source
    val_count = sum(len(lengths[shard]) for shard in lengths if shard.startswith("val"))
    is_same_split = spec.held_out is None or count_held_out(len(all_lengths), spec.held_out) == val_count
    if not is_same_split or (spec.episodes, spec.steps, spec.frame_stride) != (
        len(all_lengths),
        None,
        stored_stride,
    ):
        lengths = source.plan_lengths(spec)
        cost = CostEstimate(seconds=_COPY_SECONDS_PER_SHARD * len(lengths))
        job = graph.add(
            Job(subset.STAGE, env, spec, tuple(lengths), {"source": job}, cost, tags=JobTags(env))
        )
    has_state, action_scale, frame_shape = (
        record["has_state"],
        record["action_scale"],
        _read_frame_shape(store, record),
    )
    return EnvData(
        env, config, simulator, job, lengths, spec.frame_stride, has_state, action_scale, frame_shape
    )


def _add_demonstrations(graph: Graph, env: str, config: EnvConfig, name: str) -> _Source:
    if config.simulator != "pusht":
        raise InputError(f"worlds.{env}.replay={name!r} requires simulator: pusht")
    published = DEMONSTRATIONS[name]
    source = config.replay_source or published.url
    if not is_url(source):
        source = str((graph.directory / Path(source).expanduser()).absolute())
    spec = demonstrations.DemonstrationsJobSpec(name=name, digests=dict(published.digests), source=source)
    job = Job(demonstrations.STAGE, env, spec, tuple(published.shard_lengths), tags=JobTags(env))
    return _Source(graph.add(job), published.shard_lengths)


def _add_replay_source(graph: Graph, env: str, config: EnvConfig, store: Store) -> _Source:
    if (name := str(config.replay)) in DEMONSTRATIONS:
        return _add_demonstrations(graph, env, config, name)
    if config.replay_source:
        raise InputError(f"worlds.{env}.replay_source applies only to replay: {' or '.join(DEMONSTRATIONS)}")
    record = read_import_record(store, "dataset", name)
    # The path of a plugin is relative to another directory in the import, so only its presence is compared.
    is_plugin = all(
        PLUGIN_PATTERN.fullmatch(str(reference)) for reference in (record["world"], config.simulator)
    )
    reason = record.get("unfit_simulators", {}).get(record["world"], "")
    if not record["has_state"]:
        reason = "it has no states"
    elif record["world"] != config.simulator and not is_plugin:
        reason = f"it was not checked in that simulator; import it with --world {config.simulator} --replace"
    if reason and not reason.startswith("its frames"):  # A replay renders new frames.
        raise InputError(f"worlds.{env} cannot replay {name!r} in {config.simulator}: {reason}")
    return _add_import(graph, env, config, record)


def _add_replays(
    graph: Graph, env: str, config: EnvConfig, simulator: SimulatorSpec, store: Store
) -> EnvData:
    source = _add_replay_source(graph, env, config, store)
    sizes = config.model_dump(include={"episodes", "steps", "frame_stride", "held_out"})
    spec = replay.ReplayJobSpec(simulator=simulator, noise=config.replay_noise or 0.0, **sizes)
    lengths = source.plan_lengths(spec)
    _require_step_limit(env, sum(map(sum, lengths.values())))
    cost = _estimate_simulation(simulator, lengths, spec.frame_stride)
    job = Job(replay.STAGE, env, spec, tuple(lengths), {"source": source.job}, cost, tags=JobTags(env))
    return EnvData(env, config, simulator, graph.add(job), lengths, spec.frame_stride)


def _reject_unused_settings(env: str, config: EnvConfig) -> None:
    """Checked here rather than in `EnvConfig`, so that the settings of an earlier run's report still load."""
    for name in () if config.simulator else SIMULATOR_SETTINGS:
        if getattr(config, name) != EnvConfig.model_fields[name].default:
            raise InputError(f"worlds.{env}.{name} has no effect without a simulator; remove it")


def add_env_data(graph: Graph, env: str, config: EnvConfig, store: Store, directory: Path) -> EnvData:
    """Add the jobs that provide the episodes of the environment `env` to `graph`.

    Imports are looked up in `store`, and a plugin's path is relative to `directory`. Nothing is downloaded.

    Raises:
        InputError: A setting does not apply to the data, or no training episode has a window.
    """
    _reject_unused_settings(env, config)
    simulator = (
        resolve_simulator(config.simulator, directory, config.data_policy) if config.simulator else None
    )
    if config.data or simulator is None:
        env_data = _add_imported_data(graph, env, config, simulator, store)
    elif config.replay:
        env_data = _add_replays(graph, env, config, simulator, store)
    else:
        env_data = _add_collection(graph, env, config, simulator)
    if not env_data.count_windows("train"):
        raise InputError(
            f"no training episode of {env} has the (history + 1) x frameskip steps of one window"
        )
    graph.register_table_rows("datasets", env_data.data, {"env": env})
    return env_data


def fetch_demonstrations(store: Store, pending_jobs: Iterable[Job]) -> None:
    """Run the downloads among `pending_jobs` in this process, so that a failure precedes any cluster start.

    Raises:
        InputError: A download or its verification fails. The message names the setting for a local copy.
    """
    for job in pending_jobs:
        if job.stage.name == demonstrations.STAGE.name:
            StageContext(store, use_gpu=False).run(job, job.partitions)
