"""Do world models built on different vision encoders learn the same representation?"""

import importlib
from typing import Any

__version__ = "0.2.0"
__all__ = ["load_policy", "run_sweep"]

_MODULES = {"load_policy": "rayprh.export", "run_sweep": "rayprh.api"}


def __getattr__(name: str) -> Any:
    """Import the public functions and subpackages on first use, so that `import rayprh` is fast."""
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    if name in ("envs", "errors", "metrics", "models", "planning", "report", "study"):
        return importlib.import_module(f"rayprh.{name}")
    raise AttributeError(f"module 'rayprh' has no attribute {name!r}")
