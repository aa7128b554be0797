"""The work item that a worker receives, and the failure that it may return."""

import itertools
import traceback
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rayprh.encoders.hub import DownloadError
from rayprh.errors import RayprhError
from rayprh.stages.job import Job
from rayprh.store import ChecksumError


@dataclass(frozen=True, eq=False)
class WorkItem:
    """The partitions of `job` that one worker computes in one call, in about `estimated_seconds`."""

    job: Job
    partitions: tuple[str, ...]
    estimated_seconds: float = 0.0


class Failure(NamedTuple):
    """The result of a work item that did not complete.

    Attributes:
        kind: `final` would recur and is not retried; `error` may be transient; `lost` is the termination of a
            worker; `corrupt` is an input that failed its checksum; `stopped` is early stopping.
        cause: A one-line description.
        log: The traceback.
        node_id: The Ray node on which the error was raised, if known.
    """

    kind: Literal["final", "error", "lost", "corrupt", "stopped"]
    cause: str
    log: str
    node_id: str | None = None

    @classmethod
    def from_exception(cls, error: BaseException, lost: bool = False) -> "Failure":
        """Classify `error`. `lost` means that Ray raised it, not the stage."""
        log = "".join(traceback.format_exception(error))
        if isinstance(error, ChecksumError):
            return cls("corrupt", str(error), log)
        if isinstance(error, RayprhError):
            return cls("error" if isinstance(error, DownloadError) else "final", str(error), log)
        if lost:
            return cls("lost", f"a worker was lost ({type(error).__name__})", log)
        return cls("error", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", log)


def split_job(job: Job, partitions: list[str], on_gpu: bool, seconds: float = 0.0) -> list[WorkItem]:
    """Divide `partitions`, with a total of `seconds`, into work items of the size that the stage sets."""
    size = (on_gpu and job.stage.gpu_partitions_per_item) or job.stage.partitions_per_item or len(partitions)
    groups = itertools.batched(partitions, size)
    return [WorkItem(job, group, seconds * len(group) / len(partitions)) for group in groups]
