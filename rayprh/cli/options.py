"""The options that specify a study, shared by the commands that open one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rayprh.engine.cluster.store_location import resolve_store_location

if TYPE_CHECKING:
    from rich.console import Console

    from rayprh.study import Study

DEFAULT_OUTPUT = Path("runs")

SweepArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[SWEEP]", help="A sweep file, or a preset: smoke, demo, laptop, workstation, paper."
    ),
]
Preset = Annotated[str | None, typer.Option(help="The preset to run, or for the sweep file to extend.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
Storage = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        envvar="RAYPRH_STORAGE",
        help="A directory or s3://... Default: the bucket of a cluster that is up, or else OUTPUT/store.",
    ),
]
Output = Annotated[Path, typer.Option(help="The parent of the run directories.")]


def create_console() -> "Console":
    """Return a console with markup disabled, so that users' names print verbatim."""
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def resolve_sweep_arguments(sweep: str | None, preset: str | None) -> tuple[str, str | None]:
    """Return the file or preset to load, and the preset that replaces its `extends`."""
    from rayprh.config.loading import PRESETS, get_preset_path
    from rayprh.errors import InputError

    if preset:
        get_preset_path(preset)
    if sweep and Path(sweep).is_file():
        return sweep, preset
    if sweep and (not preset or sweep.lower() not in PRESETS):
        return sweep, None
    if not preset:
        raise InputError(f"specify a sweep file or a preset ({', '.join(PRESETS)})")
    return preset, None


def open_study(
    sweep: str | None,
    preset: str | None,
    overrides: list[str] | None,
    storage: str | None,
    output: Path,
    must_resolve: bool = True,
) -> "Study":
    """Open the study that a command's arguments specify."""
    from rayprh.study import Study

    sweep, preset = resolve_sweep_arguments(sweep, preset)
    location = resolve_store_location(storage, output)
    return Study.open(sweep, overrides or (), location, preset=preset, must_resolve=must_resolve)
