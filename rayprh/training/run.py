"""A resumable training run: epochs, checkpoints by time, and metric reports."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch.distributed as dist

from rayprh.data.windows import WindowLoader
from rayprh.store import Artifact
from rayprh.training.checkpoint_index import Checkpoint, list_checkpoints
from rayprh.training.checkpoints import History, restore_checkpoint, write_checkpoint
from rayprh.training.trainer import EpochProgress, Trainer

REPORT_INTERVAL_SECONDS = 10.0


@dataclass
class TrainingRun:
    """Trains from the latest usable checkpoint in `artifact`. Every rank makes the same calls.

    Attributes:
        trainer: The untrained model, and its optimizer.
        train_loader: The training windows.
        validation_loader: The held-out windows.
        artifact: Where checkpoints are stored.
        checkpoint_seconds: The training time between checkpoints. Each epoch also ends with one.
        report_metrics: Called every 10 seconds and after each epoch. It may raise to stop the run.
        final_epoch: The epoch whose checkpoint is permanent, if any.
        history: The metrics of each completed epoch.
    """

    trainer: Trainer
    train_loader: WindowLoader
    validation_loader: WindowLoader
    artifact: Artifact
    checkpoint_seconds: float
    report_metrics: Callable[[Mapping[str, float]], None]
    final_epoch: int | None = None
    history: History = field(default_factory=list, init=False)
    _checkpoints: list[Checkpoint] = field(default_factory=list, init=False)
    _last_saved: EpochProgress = field(default=EpochProgress(), init=False)
    _last_reported: EpochProgress = field(default=EpochProgress(), init=False)

    def iterate_epochs(
        self, required_epochs: Iterable[int], validate_untrained: bool = True
    ) -> Iterator[int]:
        """Train, and yield each of `required_epochs` while the model has that epoch's weights.

        With `validate_untrained`, `history` starts with the metrics of epoch 0.
        """
        trainer, completed_epochs = self.trainer, -1
        broadcast_objects = [
            (sorted(required_epochs), list_checkpoints(self.artifact) if trainer.rank == 0 else [])
        ]
        if trainer.world_size > 1:  # Ranks may have listed the store at different times.
            dist.broadcast_object_list(broadcast_objects, src=0)
        target_epochs, self._checkpoints = broadcast_objects[0]
        for target_epoch in target_epochs:
            start = None
            if checkpoint := self._select_checkpoint(completed_epochs, target_epoch):
                self.history, start = restore_checkpoint(self.artifact, checkpoint, trainer)
                completed_epochs = checkpoint.completed_epochs
            elif completed_epochs < 0:
                completed_epochs = 0
                if validate_untrained:
                    self.history = [{"epoch": 0} | trainer.validate(self.validation_loader, 0)]
            if completed_epochs == target_epoch:
                yield target_epoch
            for epoch in range(completed_epochs + 1, target_epoch + 1):
                self._train_epoch(epoch, start)
                start = None
                if epoch == target_epoch:
                    yield epoch
                self.report_metrics(self.history[-1] | {"step": epoch * self.train_loader.batch_count})
            completed_epochs = target_epoch

    def _select_checkpoint(self, completed_epochs: int, target_epoch: int) -> Checkpoint | None:
        """Return the latest checkpoint that is after `completed_epochs` and not after `target_epoch`."""
        usable = (item for item in self._checkpoints if item.is_usable_for(target_epoch))
        return max((item for item in usable if item.position > (completed_epochs, 0)), default=None)

    def _train_epoch(self, epoch: int, start: EpochProgress | None) -> None:
        self._last_saved = self._last_reported = start or EpochProgress()
        on_progress = functools.partial(self._handle_progress, epoch)
        metrics = self.trainer.train_epoch(self.train_loader, epoch, start, on_progress)
        self.history.append({"epoch": epoch} | metrics | self.trainer.validate(self.validation_loader, epoch))
        step_count = None if epoch == self.final_epoch else epoch * self.train_loader.batch_count
        self._save_checkpoint(EpochProgress(), step_count)

    def _handle_progress(self, epoch: int, progress: EpochProgress) -> None:
        step_count = (epoch - 1) * self.train_loader.batch_count + progress.batch_count
        if progress.seconds - self._last_saved.seconds >= self.checkpoint_seconds:
            self._save_checkpoint(progress, step_count)
            self._last_saved = progress
        seconds = progress.seconds - self._last_reported.seconds
        if seconds >= REPORT_INTERVAL_SECONDS:
            batch_count = progress.batch_count - self._last_reported.batch_count
            loss = (progress.loss_sum - self._last_reported.loss_sum) / batch_count
            throughput = batch_count * self.trainer.spec.batch_size / seconds
            self._last_reported = progress
            self.report_metrics({"step": step_count, "loss": loss, "windows_per_second": throughput})

    def _save_checkpoint(self, progress: EpochProgress, step_count: int | None) -> None:
        checkpoint = write_checkpoint(self.artifact, self.trainer, self.history, progress, step_count)
        self.delete_temporary_checkpoints(before=checkpoint)
        self._checkpoints.append(checkpoint)

    def delete_temporary_checkpoints(self, before: Checkpoint | None = None) -> None:
        """Delete the temporary checkpoints that this run has listed or written: all, or up to `before`."""
        for checkpoint in list(self._checkpoints):
            if checkpoint.is_temporary and (before is None or checkpoint.position < before.position):
                self._checkpoints.remove(checkpoint)
                if self.trainer.rank == 0:
                    self.artifact.remove(checkpoint.partition)
