"""The floating-point format of matrix multiplications on each device."""

import torch

from rayprh.kernels import onednn


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and onednn.HAS_BFLOAT16


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    """Return whether `precision` ("auto", "float32" or "bfloat16") resolves to bfloat16 on `device`.

    "auto" selects bfloat16 only on a GPU with native support. On a CPU, models run in float32.
    """
    if precision == "auto":
        return device.type == "cuda" and has_native_bfloat16(device)
    return precision == "bfloat16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return a context in which matrix multiplications on `device` use `precision`."""
    # Autocast's cache of converted weights must not outlive the capture of a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, uses_bfloat16(device, precision), cache_enabled=False)
