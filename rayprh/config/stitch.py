"""Stitching settings."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from rayprh.config.base import AnyCase, Numbers, OneOrMany, Spec
from rayprh.config.names import Name, Names
from rayprh.config.train import MAX_EPOCHS
from rayprh.errors import InputError

StitchControl = Annotated[Literal["self", "untrained_front", "untrained_back", "linear", "no_back"], AnyCase]


class StitchPair(Spec):
    """Two models to stitch. `depths` overrides `stitch.depths`."""

    front: Name
    back: Name
    depths: Annotated[Numbers, Field(min_length=1)] | None = None


class StitchId(NamedTuple):
    """Identifies a stitched model: the first `depth` blocks of `front`, then the later blocks of `back`."""

    env: str
    front: str
    back: str
    depth: int
    control: str = "none"

    @property
    def name(self) -> str:
        """The value of the `model` column in tables."""
        suffix = "" if self.control == "none" else f" [{self.control}]"
        return f"{self.front}(1-{self.depth})+{self.back}{suffix}"


class StitchConfig(Spec):
    """The `stitch` section."""

    pairs: tuple[StitchPair, ...] = ()
    worlds: Names | None = Field(None, description="default: all")
    depths: Numbers = Field((3,), min_length=1, description="blocks taken from the front model")
    widths: Numbers = Field((1024,), min_length=1, description="hidden dimensions of the adapters")
    epochs: int = Field(5, ge=1, le=MAX_EPOCHS)
    seeds: int = Field(1, ge=1, le=100, description="maximum number of training seeds to stitch")
    controls: Annotated[tuple[StitchControl, ...], OneOrMany] = Field(
        ("self", "untrained_front", "untrained_back", "linear"), description="run on the first pair"
    )


def require_valid_split(depth: int, front_block_count: int, back_block_count: int, name: str) -> None:
    """Raise `InputError` naming the stitch `name` unless both models contribute a block at `depth`."""
    max_depth = min(front_block_count, back_block_count - 1)
    if not 1 <= depth <= max_depth:
        raise InputError(f"invalid split depth {depth} for {name}: it must be from 1 to {max_depth}")
