"""Training and validation of a world model, on one rank or on several with the same global batch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rayprh.config import TrainSpec
from rayprh.data.windows import Batch, WindowLoader
from rayprh.errors import RayprhError
from rayprh.kernels import autocast, select_attention_backends
from rayprh.kernels.cuda_graphs import CudaGraphCache
from rayprh.models import WorldModel
from rayprh.models.acceleration import uses_cuda_graphs
from rayprh.seeding import derive_seed
from rayprh.training.optimizers import ModelOptimizer, compute_learning_rate

# Reading the loss synchronizes with the GPU, which also bounds the number of queued batches.
_GPU_STEPS_PER_SYNC = 16
_VALIDATION_METRICS = ("val_loss", "val_visual", "copy_loss", "copy_visual")


class DivergenceError(RayprhError):
    """The loss is NaN or infinite."""


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks; (0, 1) without a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _require_finite(loss: float, epoch: int) -> None:
    if not math.isfinite(loss):
        raise DivergenceError(f"the loss became {loss} in epoch {epoch}; try a lower train.learning_rate")


@dataclass(frozen=True)
class EpochProgress:
    """A position within an epoch. It has the same value on every rank.

    Attributes:
        batch_count: The number of completed batches.
        loss_sum: The sum of their losses.
        seconds: Their duration, by the clock of rank 0.
        seconds_waiting: The time within `seconds` that the device of rank 0 was idle, waiting for data.
    """

    batch_count: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    seconds_waiting: float = 0.0


class Trainer:
    """Trains those parameters of `model` that require gradients, with DDP if a process group exists.

    Args:
        model: The model, on its device. A compiled model stays compiled under DDP.
        spec: The optimization settings.
        seed: The seed of shuffling and dropout.
        precision: "auto", "float32" or "bfloat16".
    """

    def __init__(self, model: WorldModel, spec: TrainSpec, seed: int, precision: str = "auto") -> None:
        self.model, self.spec, self.seed, self.precision = model, spec, seed, precision
        self.rank, self.world_size = get_rank_and_world_size()
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.optimizer = ModelOptimizer(self.parameters, spec)
        self._graphs = CudaGraphCache()
        self._module: nn.Module = model
        if self.world_size > 1:
            self._module = nn.parallel.DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=model.architecture.model.is_plugin
            )

    def _compute_gradients(self, *batch: Tensor, scale: float = 1.0) -> tuple[Tensor, list[Tensor | None]]:
        self.optimizer.zero_grad()
        dropout = self.model.architecture.model.dropout
        with autocast(self.model.device, self.precision), select_attention_backends(dropout):
            loss = self._module(*self.model.normaliser(*batch))
        (loss * scale).backward()
        return loss.detach(), [parameter.grad for parameter in self.parameters.values()]

    def step(self, batch: Batch, loss_weight: float = 1.0) -> Tensor:
        """Take one step, and return the loss times `loss_weight`, this rank's fraction of the batch."""
        batch = batch.to(self.model.device)
        if uses_cuda_graphs(self.model) and self.world_size == 1:
            loss, gradients = self._graphs.replay(self._compute_gradients, *batch)
            for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
                parameter.grad = gradient
        else:  # DDP divides the sum of the ranks' gradients by world_size.
            loss, _ = self._compute_gradients(*batch, scale=loss_weight * self.world_size)
        self.optimizer.step()
        return loss * loss_weight

    def _sum_over_ranks(self, values: Tensor) -> list[float]:
        if self.world_size > 1:
            dist.all_reduce(values := values.clone())
        return values.tolist()

    def train_epoch(
        self,
        loader: WindowLoader,
        epoch: int,
        start: EpochProgress | None = None,
        on_progress: Callable[[EpochProgress], None] = lambda progress: None,
    ) -> dict[str, float]:
        """Train for one pass over `loader`. The batch order and dropout derive from `seed` and `epoch`.

        Args:
            loader: The training windows.
            epoch: The epoch's number, from 1.
            start: Where to resume. The caller must have restored torch's generators to that position.
            on_progress: Called on every rank between steps: after each on a CPU, and every 16 on a GPU.

        Returns:
            `train_loss`, `seconds` and `seconds_waiting` of the whole epoch.

        Raises:
            DivergenceError: The loss is not finite.
        """
        if start is None:
            start = EpochProgress()
            torch.manual_seed(derive_seed(self.seed, "dropout", epoch, self.rank))
        self.model.train()
        device, batch_count, progress = self.model.device, loader.batch_count, start
        steps_per_sync = 1 if device.type == "cpu" else _GPU_STEPS_PER_SYNC
        loss_sum = torch.tensor(start.loss_sum if self.rank == 0 else 0.0, device=device)
        seconds_waiting = start.seconds_waiting
        batches = loader.iterate_batches(
            derive_seed(self.seed, "shuffle", epoch), self.rank, self.world_size, start.batch_count
        )
        start_time = fetch_start_time = time.perf_counter()
        for index, (batch, loss_weight) in enumerate(batches, start.batch_count):
            if device.type == "cpu" or torch.cuda.current_stream().query():  # A busy GPU is not waiting.
                seconds_waiting += time.perf_counter() - fetch_start_time
            step_index = (epoch - 1) * batch_count + index
            self.optimizer.set_learning_rate(compute_learning_rate(self.spec, step_index, batch_count))
            loss_sum += self.step(batch, loss_weight)
            is_last = index + 1 == batch_count
            if is_last or (index + 1) % steps_per_sync == 0:
                progress = self._reduce_progress(
                    index + 1, loss_sum, start.seconds + time.perf_counter() - start_time, seconds_waiting
                )
                _require_finite(progress.loss_sum, epoch)
                if not is_last:
                    on_progress(progress)
            fetch_start_time = time.perf_counter()
        return {
            "train_loss": progress.loss_sum / batch_count,
            "seconds": progress.seconds,
            "seconds_waiting": progress.seconds_waiting,
        }

    def _reduce_progress(self, batch_count: int, loss_sum: Tensor, *durations: float) -> EpochProgress:
        """Reduce the ranks' loss sums to rank 0, so that a checkpoint restores them exactly."""
        if self.world_size == 1:
            return EpochProgress(batch_count, loss_sum.item(), *durations)
        is_rank_zero = self.rank == 0
        total, *shared_durations = self._sum_over_ranks(
            torch.cat([loss_sum[None], loss_sum.new_tensor(durations) * is_rank_zero])
        )
        loss_sum.fill_(total * is_rank_zero)
        return EpochProgress(batch_count, total, *shared_durations)

    @torch.no_grad()
    def validate(self, loader: WindowLoader, epoch: int) -> dict[str, float]:
        """Measure the one-step latent error on `loader`, regardless of the training loss function.

        Returns:
            `val_loss` and its visual term `val_visual`; and `copy_loss` and `copy_visual`, the same
            errors for the identity prediction.

        Raises:
            DivergenceError: The error is not finite.
        """
        model = self.model.eval()
        sums = torch.zeros(len(_VALIDATION_METRICS) + 1, dtype=torch.float64, device=model.device)
        for batch, loss_weight in loader.iterate_batches(0, self.rank, self.world_size):
            visual, proprio, actions = model.normaliser(*batch.to(model.device))
            latent = model.latent(visual, proprio)
            context, target = latent[:, :-1], latent[:, 1:]
            with autocast(model.device, self.precision):
                predicted = model.predict(context, actions[:, :-1])
            errors = (
                *model.compute_latent_error(predicted, target),
                *model.compute_latent_error(context, target),
            )
            sums += torch.stack([*errors, latent.new_ones(())]) * (len(latent) if loss_weight else 0)
        *error_sums, window_count = self._sum_over_ranks(sums)
        _require_finite(error_sums[0], epoch)
        return {
            name: total / window_count for name, total in zip(_VALIDATION_METRICS, error_sums, strict=True)
        }
