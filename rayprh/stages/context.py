"""The store, device and loaders that a process uses to run any stage."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rayprh.config import EncoderSpec
from rayprh.errors import DeviceError
from rayprh.stages.job import Job
from rayprh.stages.provenance import describe_provenance
from rayprh.store import Artifact, Store

if TYPE_CHECKING:
    import torch

    from rayprh.data.episodes import Dataset
    from rayprh.models import Encoder, WorldModel


_MAX_OTHER_ENCODER_BYTES = 600 << 20  # Size limit of the encoder cache, excluding the newest entry.
_encoders: dict[tuple[EncoderSpec, "torch.device", str], "Encoder"] = {}


def _count_cached_encoder_bytes() -> int:
    return sum(p.nbytes for encoder in _encoders.values() for p in encoder.backbone.module.parameters())


def _load_encoder(spec: EncoderSpec, device: "torch.device", precision: str) -> "Encoder":
    from rayprh.encoders.hub import verify_local_weights
    from rayprh.models import Encoder

    if (key := (spec, device, precision)) not in _encoders:
        while _count_cached_encoder_bytes() > _MAX_OTHER_ENCODER_BYTES:
            del _encoders[next(iter(_encoders))]
        encoder = Encoder(spec, device, precision)
        verify_local_weights(spec)  # They may have been replaced while they were loading.
        _encoders[key] = encoder
    return _encoders[key]


def discard_metrics(job: Job, metrics: Mapping[str, float]) -> None:
    """Do nothing: the default of `StageContext.report_metrics`."""


@dataclasses.dataclass(frozen=True)
class StageContext:
    """The resources of one worker. Torch is imported on first use, so other stages start quickly.

    Attributes:
        store: Where inputs are read and outputs written.
        use_gpu: True requires a GPU, False uses the CPU, and None uses a GPU if there is one.
        threads: The number of torch threads; None leaves it unchanged.
        compile: Whether models on a GPU use CUDA graphs and compilation.
        report_metrics: Called by a stage with its job and current metrics. It may raise to abort the job.
        job_state: The result of the stage's `load_state`, if an actor has cached one.
    """

    store: Store
    use_gpu: bool | None = None
    threads: int | None = None
    compile: bool = True
    report_metrics: Callable[[Job, Mapping[str, float]], None] = discard_metrics
    job_state: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _device(self) -> "torch.device":
        """Resolved once, because torch's current CUDA device is thread-local."""
        import torch

        if self.use_gpu is not False and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        if self.use_gpu:
            raise DeviceError(
                "this worker was assigned a GPU, but CUDA is unavailable to torch; "
                "check the node's driver with nvidia-smi, or set resources.gpus=0 to use CPUs"
            )
        return torch.device("cpu")

    @property
    def device(self) -> "torch.device":
        """The device for models. Raises `DeviceError` if `use_gpu` is true and CUDA is unavailable."""
        import torch

        if self.threads and torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        return self._device

    def _describe_provenance(self, job: Job) -> dict[str, Any]:
        precision = getattr(getattr(job.spec, "agent", job.spec), "precision", None)
        return describe_provenance(self._device if precision else None, precision)

    def get_artifact(self, job: Job) -> Artifact:
        """Return the artifact of `job`. Partitions written through it record their provenance."""
        artifact = self.store.get_artifact(job.stage.name, job.key)
        return dataclasses.replace(artifact, get_provenance=functools.partial(self._describe_provenance, job))

    def load_dataset(self, job: Job) -> "Dataset":
        """Open the episodes of a collected or imported dataset."""
        from rayprh.data.episodes import Dataset

        return Dataset(self.get_artifact(job), job.partitions)

    def load_encoder(self, spec: EncoderSpec, precision: str) -> "Encoder":
        """Load an encoder on `device`. The process caches it, and evicts earlier ones by size."""
        return _load_encoder(spec, self.device, precision)

    def move_to_device(self, model: "WorldModel") -> "WorldModel":
        """Move `model` to `device`, and apply the `compile` setting."""
        from rayprh.models.acceleration import accelerate

        return accelerate(model.to(self.device), self.compile)

    def load_model(self, job: Job, partition: str) -> "WorldModel":
        """Load the checkpoint `partition` of a training job or an import on `device`."""
        from rayprh.models.checkpoint import read_model

        plugin = getattr(job.spec, "plugin", None)
        return self.move_to_device(read_model(self.get_artifact(job), partition, plugin))

    def run(self, job: Job, partitions: Sequence[str]) -> None:
        """Compute those of `partitions` that are missing from the store."""
        artifact = self.get_artifact(job)
        if missing := [partition for partition in partitions if artifact.find_metadata(partition) is None]:
            assert job.stage.run is not None
            try:
                job.stage.run(job, missing, self)
            finally:
                # A reused worker shares its GPU, so it must release the memory of a finished job.
                if (
                    (torch := sys.modules.get("torch"))
                    and self.job_state is None
                    and torch.cuda.is_initialized()
                ):
                    torch.cuda.empty_cache()
