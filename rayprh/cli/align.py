"""`rayprh align`: compare two feature files, without Ray."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

FeatureFile = Annotated[
    str,
    typer.Argument(help="NPY, NPZ, safetensors, PT, Parquet or CSV. FILE:NAME selects an array or columns."),
]
Layer = Annotated[int | None, typer.Option(help="Use one index of axis 1 of a (samples, layers, D) array.")]


def _format_scores(scores: dict[str, Any]) -> Iterator[str]:
    from rayprh.data.feature_files.base import format_names

    for name, value in scores.items():
        if name == "layer_matrix":
            yield "layer_matrix (m-kNN; rows are layers of A, columns are layers of B)"
            yield "    " + "".join(f"{index:>7}" for index in range(len(value[0])))
            for index, row in enumerate(value):
                yield f"{index:>4}" + "".join(f"{score:7.4f}" for score in row)
        elif isinstance(value, float):
            yield f"{name:<20}{value:.4f}"
        elif value != []:
            yield f"{name:<20}{format_names(value) if isinstance(value, list) else value}"


def align(
    a: FeatureFile,
    b: FeatureFile,
    k: Annotated[int, typer.Option("--k", "-k", help="The number of neighbors.")] = 10,
    seed: Annotated[int, typer.Option(help="The seed of the permutation test.", min=0)] = 0,
    pool: Annotated[
        str | None, typer.Option(help="Reduce axis 1 of a (samples, tokens, D) array: mean, max or flatten.")
    ] = None,
    layer_a: Layer = None,
    layer_b: Layer = None,
    keep_duplicates: Annotated[
        bool, typer.Option("--keep-duplicates", help="Retain samples that are repeated in both files.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare two feature files, with one sample per row, by every alignment metric."""
    from rayprh.stages.align_files import align_files

    scores = align_files(
        a, b, k, seed, pool=pool, layer_a=layer_a, layer_b=layer_b, keep_duplicates=keep_duplicates
    )
    print(json.dumps(scores, indent=1) if as_json else "\n".join(_format_scores(scores)))
