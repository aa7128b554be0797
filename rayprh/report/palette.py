"""One color and marker per model: the same in every figure, and for built-in encoders in every report."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple


class Style(NamedTuple):
    """A series' Matplotlib color, marker and line style."""

    color: str
    marker: str
    line_style: str = "-"


GRAY = "#555555"
# From Okabe and Ito's and Paul Tol's colorblind-safe sets. Markers distinguish the series in grayscale.
_ENCODER_STYLES = {
    "dinov2-s": Style("#0072B2", "o"),
    "dinov2-b": Style("#56B4E9", "s"),
    "dinov2-l": Style("#CC79A7", "p"),
    "dinov2-g": Style("#332288", "h"),
    "siglip": Style("#009E73", "^"),
    "mae": Style("#E69F00", "D"),
    "resnet18": Style("#D55E00", "v"),
    "resnet18-spatial": Style("#882255", "<"),
}
_FALLBACK_COLORS = ("#332288", "#CC6677", "#44AA99", "#999933", "#AA4499", "#661100", "#117733")
_FIXED_STYLES = {
    "stitched": Style("#000000", "o"),
    "oracle": Style("#000000", "", "--"),
    "proprio": Style("#777777", "x"),
    "random": Style("#777777", "", "-."),
    "no-op": Style("#777777", "", ":"),
}


def build_palette(names: Sequence[str]) -> dict[str, Style]:
    """Return the style of each of `names`, then of the baselines. Legends follow this order."""
    reserved_colors = {style.color for name, style in _ENCODER_STYLES.items() if name in names}
    all_colors = dict.fromkeys([*_FALLBACK_COLORS, *(style.color for style in _ENCODER_STYLES.values())])
    colors, markers = cycle(color for color in all_colors if color not in reserved_colors), cycle(">dhs<p8")
    styles = {name: _ENCODER_STYLES.get(name) or Style(next(colors), next(markers)) for name in names}
    return styles | {name: style for name, style in _FIXED_STYLES.items() if name not in styles}
