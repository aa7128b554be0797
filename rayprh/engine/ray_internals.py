"""Every use of a private Ray name. Review this module when the pinned Ray version changes."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def silence_worker_errors() -> None:
    """Suppress Ray's traceback for each worker that crashes, which no setting disables."""
    import ray

    ray._private.worker.print_to_stdstream = lambda *_, **__: None


@contextlib.contextmanager
def replace_worker_setup_script(script: str) -> Iterator[str]:
    """Make `ray.init` in the block start workers through `script`. Yields the default script's path."""
    from ray._private import ray_constants

    file_name, ray_constants.SETUP_WORKER_FILENAME = ray_constants.SETUP_WORKER_FILENAME, script
    try:
        yield str(Path(ray_constants.__file__).parent / "workers" / file_name)
    finally:
        ray_constants.SETUP_WORKER_FILENAME = file_name


@contextlib.contextmanager
def omit_monitor_processes() -> Iterator[None]:
    """Make `ray.init` in the block start neither the autoscaler nor the forwarder of worker logs."""
    from ray._private.node import Node

    methods = Node.start_monitor, Node.start_log_monitor
    Node.start_monitor = Node.start_log_monitor = lambda _: None
    try:
        yield
    finally:
        Node.start_monitor, Node.start_log_monitor = methods


def get_log_directory() -> str:
    """Return the log directory of the Ray node that this process is connected to."""
    import ray

    return ray._private.worker.global_worker.node.get_logs_dir_path()


@functools.cache
def _disable_data_actor_restarts() -> None:
    """Default to `max_restarts=0`. The read that is fused into the actors rejects it as an option."""
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

    apply_defaults = ActorPoolMapOperator._apply_default_remote_args
    ActorPoolMapOperator._apply_default_remote_args = staticmethod(
        lambda options, context: apply_defaults({"max_restarts": 0} | options, context)
    )


def map_blocks_on_gpus(dataset: Any, mapper_class: type, **options: Any) -> Any:
    """Call `dataset.map_batches`, allowing `batch_size=None` with GPUs. A dead actor is not restarted.

    The public method requires a batch size on GPUs, and an operator with one is not fused with its read.
    """
    _disable_data_actor_restarts()
    return dataset.map_batches_internal(mapper_class, **options)


def get_data_parallel_trainer_class() -> Any:
    """Return the base class of `TorchTrainer`. It starts no process group, and does not import torch."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    return DataParallelTrainer


def remove_helper_actors(trainer_class: type, is_embedded: bool) -> Any:
    """Return a subclass of a Ray Train `trainer_class` that starts no unused helper process.

    Features come from the store, so the dataset manager is unused. The placement group cleaner requires
    the dashboard, which an embedded Ray (`is_embedded`) does not run.
    """
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    unused = (DatasetsCallback, PlacementGroupCleanerCallback) if is_embedded else (DatasetsCallback,)

    class Trainer(trainer_class):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, unused)]

    return Trainer
