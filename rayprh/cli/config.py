"""`rayprh config`."""

from rayprh.cli.options import Overrides, Preset, SweepArgument, resolve_sweep_arguments


def config(sweep: SweepArgument = None, preset: Preset = None, overrides: Overrides = None) -> None:
    """Print a sweep with its preset, overrides and defaults applied, as a valid sweep file."""
    from rayprh.config.loading import format_sweep, load_sweep

    sweep, preset = resolve_sweep_arguments(sweep, preset)
    print(format_sweep(load_sweep(sweep, overrides or (), preset)), end="")
