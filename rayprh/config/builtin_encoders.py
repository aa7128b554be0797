"""The built-in encoders, and the syntax of encoder names."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from rayprh.config.base import format_suggestion


class EncoderName(NamedTuple):
    """A parsed entry of `encoders`. `width` (channels) and `gigaflops` are known only for built-ins."""

    family: Literal["hf", "timm", "open_clip", "file", "directory"]
    source: str
    output: Literal["patches", "pooled", "dilated"] = "patches"
    width: int | None = None
    gigaflops: float | None = None  # For one frame of 14 x 14 patches.
    random_weights: bool = False


BUILTIN_ENCODERS = {
    "dinov2-s": EncoderName("hf", "facebook/dinov2-small", width=384, gigaflops=9.2),
    "dinov2-b": EncoderName("hf", "facebook/dinov2-base", width=768, gigaflops=35),
    "dinov2-l": EncoderName("hf", "facebook/dinov2-large", width=1024, gigaflops=123),
    "dinov2-g": EncoderName("hf", "facebook/dinov2-giant", width=1536, gigaflops=456),
    "mae": EncoderName("hf", "facebook/vit-mae-base", width=768, gigaflops=35),
    "siglip": EncoderName("open_clip", "timm/ViT-B-16-SigLIP", width=768, gigaflops=35),
    "resnet18": EncoderName("timm", "timm/resnet18.a1_in1k", "pooled", 512, 3.6),
    "resnet18-spatial": EncoderName("timm", "timm/resnet18.a1_in1k", "dilated", 512, 6.1),
}

PLUGIN_PATTERN = re.compile(r"(?P<file>.+\.py):(?P<object>\w+)", re.IGNORECASE)
_PREFIX_PATTERN = re.compile(r"(?P<family>hf|timm|open_clip):\s*(?P<source>.+)", re.IGNORECASE)


def is_path(text: str) -> bool:
    """Return whether `text` is a filesystem path, as opposed to a hub repository."""
    return text.startswith((".", "~")) or Path(text).is_absolute()


def parse_encoder(name: str) -> EncoderName:
    """Parse an entry of `encoders`. Raise `ValueError` if it matches no built-in name and no syntax."""
    if name.lower().startswith("random:"):
        parsed = parse_encoder(name[len("random:") :])
        if parsed.family == "file":
            raise ValueError(f"{name}: 'random:' does not apply to a plugin encoder")
        return parsed._replace(random_weights=True)
    if name in BUILTIN_ENCODERS:
        return BUILTIN_ENCODERS[name]
    if PLUGIN_PATTERN.fullmatch(name):
        return EncoderName("file", name)
    if match := _PREFIX_PATTERN.fullmatch(name):
        return EncoderName(match["family"].lower(), match["source"])  # type: ignore[arg-type]
    if is_path(name):
        return EncoderName("directory", name)
    raise ValueError(
        f"unknown encoder {name!r}; {format_suggestion(name, BUILTIN_ENCODERS)} "
        "(others are written hf:ID, timm:ID, open_clip:ID, ./DIRECTORY or FILE.py:CLASS)"
    )
