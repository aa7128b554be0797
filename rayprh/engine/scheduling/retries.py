"""Whether and when a failed work item runs again."""

from collections import Counter
from collections.abc import Hashable

from rayprh.config import Resources
from rayprh.engine.work_items import Failure, WorkItem

LOST_WORKER_RETRIES = 8
_LOCAL_DELAY_SECONDS, _REMOTE_DELAY_SECONDS, _MAX_DELAY_SECONDS = 1.0, 60.0, 900.0


class RetryPolicy:
    """Counts the failed attempts of each work item.

    Args:
        resources: Gives `retries` and `retry_delay_seconds`.
        is_store_local: Selects the default delay. An outage of a remote store can last minutes.
    """

    def __init__(self, resources: Resources, is_store_local: bool) -> None:
        self._limits = {"error": resources.retries, "lost": LOST_WORKER_RETRIES}
        default = _LOCAL_DELAY_SECONDS if is_store_local else _REMOTE_DELAY_SECONDS
        self._delay_seconds = (
            default if resources.retry_delay_seconds is None else resources.retry_delay_seconds
        )
        self._attempt_counts: Counter[Hashable] = Counter()

    def record_failure(self, item: WorkItem, failure: Failure, checkpoint: Hashable) -> float | None:
        """Return the seconds until the next attempt at `item`, or None if there is none.

        `checkpoint` identifies the item's stored progress. Attempts are counted per checkpoint, so a
        training that advances between failures is always retried.
        """
        key = item.job, item.partitions, failure.kind, checkpoint
        self._attempt_counts[key] += 1
        attempt_count = self._attempt_counts[key]
        if attempt_count > self._limits.get(failure.kind, 0):
            return None
        if failure.kind == "error":
            return min(
                self._delay_seconds * 2 ** (attempt_count - 1), max(self._delay_seconds, _MAX_DELAY_SECONDS)
            )
        return 2.0 * (attempt_count - 1)
