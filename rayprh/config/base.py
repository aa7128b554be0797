"""The base class and field types of all settings: frozen, finite and strict about unknown keys."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


@dataclass(frozen=True)
class OmitFromKey:
    """Annotation of a field added after format 1: cache keys omit the field while it equals `when`.

    `when` is the value that reproduces the behavior without the field, whatever the default is:

        optimizer: Annotated[str, OmitFromKey(when="adamw")] = "adamw"
    """

    when: Any


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a hint for an error message: the choice closest to `word`, or else all `choices`."""
    choices = list(choices)
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"


def require_distinct(key: str, values: tuple[Any, ...], low: int | None = None, high: int = 2**31) -> None:
    """Raise `ValueError` naming `key` if a value repeats or, given `low`, is outside [low, high]."""
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{key} lists {value!r} twice")
        if low is not None and not low <= value <= high:
            raise ValueError(f"{key}: {value} is out of range; it must be from {low} to {high}")


def _convert_to_lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _convert_to_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


AnyCase = BeforeValidator(_convert_to_lowercase)
OneOrMany = BeforeValidator(_convert_to_list)
Numbers = Annotated[tuple[int, ...], OneOrMany]
Precision = Annotated[Literal["auto", "float32", "bfloat16"], AnyCase]
Pooling = Annotated[Literal["mean", "max"], AnyCase]


class Spec(BaseModel):
    """Immutable settings. Validation rejects unknown keys, NaN, and booleans in numeric fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, raw_config: Any) -> Any:
        for key, value in raw_config.items() if isinstance(raw_config, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {format_suggestion(str(key), cls.model_fields)}")
            # Pydantic would convert true to 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation not in (bool, bool | None):
                raise ValueError(f"{key} cannot be {str(value).lower()}")
        return raw_config
