"""The names and positions of a run's resumable checkpoints, readable without torch.

`resume-EPOCH` is the state after a job's last epoch. It is retained, so a longer job can resume from it.
`step-STEP` is temporary: the next checkpoint of the run replaces it.
"""

from typing import NamedTuple

from rayprh.store import Artifact
from rayprh.store.partition_names import RESUME_PREFIX, parse_index

STEP_PREFIX = "step-"


class Checkpoint(NamedTuple):
    """A stored training state, `batch_count` batches after the end of epoch `completed_epochs`."""

    completed_epochs: int
    batch_count: int
    partition: str
    is_temporary: bool

    @property
    def position(self) -> tuple[int, int]:
        """A key that orders checkpoints by training progress."""
        return self.completed_epochs, self.batch_count

    def is_usable_for(self, epoch: int) -> bool:
        """Return whether `position` is at or before the end of `epoch`."""
        return self.position <= (epoch, 0)


def list_checkpoints(artifact: Artifact) -> list[Checkpoint]:
    """Return the checkpoints of `artifact`, in order of training progress."""
    checkpoints = []
    for partition in artifact.list_partitions():
        if partition.startswith(RESUME_PREFIX):  # Format 1 records the epoch in the name only.
            checkpoints.append(Checkpoint(parse_index(partition), 0, partition, is_temporary=False))
        elif partition.startswith(STEP_PREFIX) and (metadata := artifact.find_metadata(partition)):
            position = metadata.info["completed_epochs"], metadata.info["progress"]["batch_count"]
            checkpoints.append(Checkpoint(*position, partition, is_temporary=True))
    return sorted(checkpoints)
