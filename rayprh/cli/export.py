"""`rayprh export`."""

from pathlib import Path
from typing import Annotated

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Overrides, Preset, Storage, open_study
from rayprh.errors import InputError


def export(
    sweep: Annotated[str, typer.Argument(help="A sweep file or a preset.")],
    directory: Annotated[Path, typer.Argument(help="The destination, which must be new or empty.")],
    model: Annotated[str | None, typer.Option(help="Required if the sweep has several.")] = None,
    env: Annotated[str | None, typer.Option("--world", help="Required if the sweep has several.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: the first.")] = None,
    epoch: Annotated[int | None, typer.Option(help="Default: train.epochs.")] = None,
    preset: Preset = None,
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Write a trained model to a directory for `rayprh.load_policy`. In a grid, --set selects the cell."""
    from rayprh.export import export_policy

    study = open_study(sweep, preset, overrides, storage, output)
    env = env or _require_single("--world", {jobs.env_data.env for jobs in study.models})
    model = model or _require_single("--model", {jobs.name for jobs in study.models})
    export_policy(study, directory, env, model, seed, epoch)
    print(f"Exported {env}/{model}. Load it with rayprh.load_policy({str(directory)!r})")


def _require_single(option: str, choices: set[str]) -> str:
    if len(choices) > 1:
        raise InputError(f"pass {option} with one of: {', '.join(sorted(choices))}")
    return next(iter(choices))
