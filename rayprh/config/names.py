"""Names of environments, encoders and models in a sweep."""

from typing import Annotated

from pydantic import AfterValidator, Field

from rayprh.config.base import OneOrMany
from rayprh.config.builtin_encoders import BUILTIN_ENCODERS
from rayprh.config.builtin_envs import BUILTIN_ENVS


def normalize_name(name: str) -> str:
    """Strip `name`, and convert it to lowercase if it is a built-in environment or encoder."""
    name = name.strip()
    return (
        name.lower() if name.lower().removeprefix("random:") in (*BUILTIN_ENCODERS, *BUILTIN_ENVS) else name
    )


Name = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(normalize_name)]
Names = Annotated[tuple[Name, ...], OneOrMany]
