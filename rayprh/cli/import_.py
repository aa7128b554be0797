"""`rayprh import`: copy a dataset or a DINO-WM checkpoint into the store."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Storage, resolve_store_location
from rayprh.errors import InputError

if TYPE_CHECKING:
    from rayprh.store import Store


def import_(
    source: Annotated[
        Path,
        typer.Argument(
            help="A DINO-WM checkpoint, or a dataset: DINO-WM, LeRobot, Minari, stable-worldmodel, "
            "HDF5, NPZ, Zarr, Lance, or a directory of videos or images."
        ),
    ],
    name: Annotated[str | None, typer.Option(help="Its name in sweeps. Default: the source's name.")] = None,
    world: Annotated[
        str | None,
        typer.Option(help="A built-in environment, Gymnasium ID or FILE.py:CLASS. Inferred for DINO-WM."),
    ] = None,
    action_scale: Annotated[
        float | None, typer.Option(help="Multiply the source's actions by this to get the simulator's.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete an earlier import of this name.")
    ] = False,
    held_out: Annotated[
        float | None,
        typer.Option(help="Datasets: the fraction to hold out. Default: the stored split, or 0.1."),
    ] = None,
    frame_stride: Annotated[int | None, typer.Option(help="Datasets: keep every n-th frame.", min=1)] = None,
    action_offset: Annotated[
        int | None,
        typer.Option(
            help="Datasets: the action after observation t is in row t + N. Default: 0.", min=-100, max=100
        ),
    ] = None,
    pixel_max: Annotated[
        int | None, typer.Option(help="Datasets: maximum of float pixels, 1 or 255. Default: inferred.")
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=ARRAY",
            help="Datasets: the array for a role, as in frames=wrist. A repeated role concatenates.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Checkpoints: take action and proprio statistics from this imported dataset."),
    ] = None,
    history: Annotated[int | None, typer.Option(help="Checkpoints: frames of context.", min=1)] = None,
    frameskip: Annotated[int | None, typer.Option(help="Checkpoints: steps between frames.", min=1)] = None,
    encoder: Annotated[
        str | None, typer.Option(help="Checkpoints: the encoder, as a sweep names it.")
    ] = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Import a dataset or a DINO-WM checkpoint, for sweeps to use by name."""
    from rayprh.config.builtin_encoders import PLUGIN_PATTERN
    from rayprh.config.builtin_envs import BUILTIN_ENVS, is_gymnasium_id
    from rayprh.config.names import normalize_name
    from rayprh.data.training_run import is_checkpoint
    from rayprh.store import Store

    source, world = source.expanduser(), world and normalize_name(world)
    if not source.exists():
        raise InputError(f"no file or directory {source}")
    if world is not None and not (
        world in BUILTIN_ENVS or PLUGIN_PATTERN.fullmatch(world) or is_gymnasium_id(world)
    ):
        raise InputError(
            f"--world takes {', '.join(BUILTIN_ENVS)}, a Gymnasium ID or FILE.py:CLASS, and got {world!r}"
        )
    if action_scale is not None and not 1e-6 <= action_scale <= 1e6:
        raise InputError(f"--action-scale must be from 1e-6 to 1e6, and is {action_scale}")

    store = Store(resolve_store_location(storage, output))
    common_options = _drop_none(name=name, env=world, action_scale=action_scale, replace=replace)
    dataset_options = _drop_none(
        held_out=held_out,
        frame_stride=frame_stride,
        action_offset=action_offset,
        pixel_max=pixel_max,
        key=key or None,
    )
    checkpoint_options = _drop_none(data=data, history=history, frameskip=frameskip, encoder=encoder)
    if is_checkpoint(source):
        _reject_options(dataset_options, f"{source}, which is a checkpoint")
        messages = _import_checkpoint(store, source, **common_options, **checkpoint_options)
    else:
        _reject_options(checkpoint_options, f"{source}, which is a dataset")
        messages = _import_dataset(store, source, **common_options, **dataset_options)
    print("\n".join(messages))


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _reject_options(options: dict[str, Any], description: str) -> None:
    for name in options:
        raise InputError(f"--{name.replace('_', '-')} does not apply to {description}")


def _format_sweep_entry(env: str, **settings: Any) -> list[str]:
    import yaml

    entry = yaml.safe_dump(
        {"worlds": {env: settings}}, default_flow_style=False, sort_keys=False, allow_unicode=True
    )
    return ["", "Use it in a sweep:", "", entry.rstrip()]


def _import_dataset(
    store: "Store", path: Path, env: str | None = None, key: Sequence[str] = (), **options: Any
) -> list[str]:
    from rich.console import Console
    from rich.progress import Progress

    from rayprh.config.builtin_envs import BUILTIN_ENVS
    from rayprh.data.formats.base import ReadOptions
    from rayprh.data.formats.registry import open_source_dataset
    from rayprh.data.importer import import_dataset
    from rayprh.data.simulator_check import Simulator
    from rayprh.envs import open_simulator
    from rayprh.study.env_data import resolve_simulator

    source = open_source_dataset(
        path, ReadOptions(key, options.get("action_offset", 0), can_render=bool(env))
    )
    env = env or source.env
    simulator = Simulator(env, open_simulator(resolve_simulator(env, Path()))) if env else None
    if simulator and env == "pusht":
        from rayprh.data.pusht_conversion import convert_pusht

        source = convert_pusht(
            source, simulator.env, options.get("action_scale", 1), options.get("pixel_max")
        )
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Importing", total=None)
        name, record, messages = import_dataset(
            store,
            source,
            simulator,
            on_progress=lambda done_count, total_count: progress.update(
                task, completed=done_count, total=total_count
            ),
            **options,
        )

    stride, defaults = record["frame_stride"], BUILTIN_ENVS.get(env or "", {"history": 1, "frameskip": 1})
    return messages + _format_sweep_entry(
        name,
        data=name,
        # An explicit null, because an environment with a built-in name would otherwise get its simulator.
        simulator=None if record["unfit_simulators"] else env,
        history=defaults["history"],
        frameskip=stride if defaults["frameskip"] % stride else defaults["frameskip"],
    )


def _import_checkpoint(store: "Store", path: Path, **options: Any) -> list[str]:
    from rayprh.data.checkpoint_importer import import_checkpoint

    name, record, messages = import_checkpoint(store, path, **options)
    return messages + _format_sweep_entry(
        record["data"] or record["simulator"],
        **_drop_none(data=record["data"]),
        simulator=record["simulator"],
        history=record["architecture"]["history"],
        frameskip=record["frameskip"],
        checkpoints=[name],
    )
