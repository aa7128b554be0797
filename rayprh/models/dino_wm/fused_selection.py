"""Decide whether a GPU uses the fused Triton kernels, by measuring them once per node and block shape."""

import fcntl
import functools
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from rayprh.store.artifact import compute_digest
from rayprh.store.cache import get_cache_directory
from rayprh.store.filesystem import write_atomically

MAX_RELATIVE_ERROR = 0.03  # About 8 times the unit roundoff of bfloat16.
_TIMEOUT_SECONDS = 600
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_SOURCE_PATTERNS = ("kernels/triton_*.py", "models/dino_wm/fused_*.py")

logger = logging.getLogger(__name__)


class BlockShape(NamedTuple):
    """The settings that the kernels of one block are specialized for."""

    history: int
    tokens: int
    hidden_dim: int
    heads: int
    head_dim: int
    mlp_dim: int
    dropout: float


class KernelMeasurement(NamedTuple):
    """The result of `fused_check`, for the forward and backward pass of one block."""

    relative_error: float  # The largest over the output and all gradients.
    triton_seconds: float
    pytorch_seconds: float

    @property
    def selects_triton(self) -> bool:
        """Whether the fused kernels are both accurate and faster."""
        return self.relative_error <= MAX_RELATIVE_ERROR and self.triton_seconds < self.pytorch_seconds


def _describe_platform(device: torch.device) -> list[str]:
    return [torch.cuda.get_device_name(device), torch.__version__, importlib.metadata.version("triton")]


def _get_record_path(shape: BlockShape, device: torch.device) -> Path:
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
    identity = json.dumps([shape, *_describe_platform(device)]).encode() + b"".join(
        map(Path.read_bytes, paths)
    )
    return get_cache_directory() / "kernels" / f"{compute_digest(identity)}.json"


def _run_check(shape: BlockShape, device: torch.device) -> KernelMeasurement:
    command = [sys.executable, "-m", "rayprh.models.dino_wm.fused_check", str(device), json.dumps(shape)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_PACKAGE_DIRECTORY.parent), *sys.path])}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    )
    if result.returncode:
        raise subprocess.SubprocessError(f"exit status {result.returncode}: {result.stderr[-2000:]}")
    return KernelMeasurement(*json.loads(result.stdout.splitlines()[-1]))


def load_measurement(shape: BlockShape, device: torch.device) -> KernelMeasurement:
    """Return the node's cached measurement of `shape` on `device`. A miss is computed under a file lock.

    Raises:
        subprocess.SubprocessError: The check crashed or timed out. This is not cached.
        OSError: The cache directory is not writable.
    """
    path = _get_record_path(shape, device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return KernelMeasurement(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            measurement = _run_check(shape, device)
            write_atomically(path, json.dumps(measurement._asdict()).encode())
            return measurement


def is_supported(shape: BlockShape) -> bool:
    """Return whether Triton is installed and the kernels accept `shape`."""
    try:
        from rayprh.kernels.triton_attention import HEAD_DIMS
        from rayprh.kernels.triton_pointwise import MAX_HIDDEN_DIM
    except ImportError:
        return False
    return shape.head_dim in HEAD_DIMS and shape.hidden_dim <= MAX_HIDDEN_DIM


@functools.cache
def selects_triton(shape: BlockShape, device: torch.device) -> bool:
    """Return whether blocks of `shape` should use the fused kernels on `device`, and log the reason."""
    if not is_supported(shape):
        logger.info("Using PyTorch kernels: Triton is missing or does not support %s", shape)
        return False
    try:
        measurement = load_measurement(shape, device)
    except (subprocess.SubprocessError, OSError, ImportError) as error:
        logger.warning(
            "Using PyTorch kernels: the check of the Triton kernels failed for %s: %s", shape, error
        )
        return False
    logger.info(
        "Using %s kernels for %s: %s",
        "Triton" if measurement.selects_triton else "PyTorch",
        shape,
        measurement,
    )
    return measurement.selects_triton
