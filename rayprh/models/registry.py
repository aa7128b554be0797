"""Construction of a world model from the name of its architecture."""

import pkgutil
from typing import Any

from rayprh.config.architecture import Architecture
from rayprh.config.model import BUILTIN_ARCHITECTURES
from rayprh.errors import InputError, RayprhError
from rayprh.models.base import WorldModel
from rayprh.plugins import Plugin


def build_model(architecture: Architecture, plugin: Plugin | None = None) -> WorldModel:
    """Construct the model that `architecture.model.architecture` names, using torch's global generator.

    Args:
        architecture: The model's dimensions and settings.
        plugin: The resolved class, if the name is FILE.py:CLASS.

    Raises:
        InputError: `plugin` is missing, is not a `WorldModel` subclass, or its constructor raises.
    """
    spec = architecture.model
    if not spec.is_plugin:
        return pkgutil.resolve_name(BUILTIN_ARCHITECTURES[spec.architecture])(architecture)
    if plugin is None:
        raise InputError(f"architecture={spec.architecture!r} requires plugin=resolve_plugin(...)")
    model_class = plugin.load()
    if not (isinstance(model_class, type) and issubclass(model_class, WorldModel)):
        raise InputError(f"{plugin} must be a subclass of rayprh.models.WorldModel")
    arguments: dict[str, Any] = spec.arguments
    try:
        model = model_class(architecture, **arguments)
    except (RayprhError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"cannot construct {plugin} with arguments={arguments}: {type(error).__name__}: {error}"
        ) from error
    if getattr(model, "architecture", None) != architecture:
        raise InputError(f"the constructor of {plugin} must call super().__init__(architecture)")
    return model
