"""Describe the software and hardware that compute a partition."""

import functools
import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

from rayprh import __version__

if TYPE_CHECKING:
    import torch

_LIBRARIES = (
    *("torch", "triton", "ray", "numpy", "transformers", "timm", "open_clip_torch"),
    *("gymnasium", "mujoco", "pymunk"),
)


@functools.cache
def _read_versions() -> dict[str, str]:
    versions = {"rayprh": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions


def describe_provenance(device: "torch.device | None", precision: str | None) -> dict[str, Any]:
    """Return `versions`, `device`, `precision`, `world_size`, `threads` and `kernels` of this process.

    Args:
        device: The device that runs the job's model, or None if it has no model.
        precision: The job's precision setting, which is resolved for `device`; or None.
    """
    provenance = {"versions": _read_versions(), "device": "cpu", "precision": None, "world_size": 1}
    if device is None:
        return provenance
    from rayprh.kernels import uses_bfloat16
    from rayprh.models.acceleration import get_active_kernels

    torch = sys.modules["torch"]
    return provenance | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": precision and ("bfloat16" if uses_bfloat16(device, precision) else "float32"),
        "world_size": torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        "threads": torch.get_num_threads(),
        "kernels": get_active_kernels(),
    }
