"""The names and sizes of partitions, which the job graph requires before any partition exists."""

FRAMES_PER_SHARD = 256
QUERIES_PER_BLOCK = 4096
RESUME_PREFIX = "resume-"  # Of a training run's latest checkpoint, which includes the optimizer state.


def format_shard_name(split: str, index: int) -> str:
    """Return the name of shard `index` of `split`, "train" or "val"."""
    return f"{split}-{index:05d}"


def format_epoch_name(epoch: int) -> str:
    """Return the name of the checkpoint after `epoch` epochs."""
    return f"epoch-{epoch:04d}"


def format_task_name(index: int) -> str:
    """Return the name of planning task `index`."""
    return f"task-{index:04d}"


def format_block_names(representation: str, sample_count: int) -> list[str]:
    """Return the names of the query blocks of one representation's neighbor graph."""
    return [f"{representation}+{start}" for start in range(0, sample_count, QUERIES_PER_BLOCK)]


def parse_index(partition: str) -> int:
    """Return the integer suffix of the name `partition`, from an artifact listing."""
    return int(partition.rpartition("-")[2])
