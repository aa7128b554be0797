"""`rayprh list`."""

import json
from typing import Annotated

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Storage, create_console, resolve_store_location


def list_(
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the stored models, with their disk usage and the settings that distinguish them."""
    from rayprh.cli.printing import print_table
    from rayprh.config.grid import format_axes
    from rayprh.store import Store
    from rayprh.store.model_catalog import list_models

    store, console = Store(resolve_store_location(storage, output)), create_console()
    models = list_models(store)
    if as_json:
        print(json.dumps([model._asdict() for model in models], indent=1))
        return
    rows = [
        [
            *(model.id, model.stage, model.name),
            max((name for name in model.checkpoints if not name.startswith("resume")), default=""),
            *(f"{model.size_bytes / 1e6:,.1f}", ", ".join(model.sweeps), format_axes(model.settings)),
        ]
        for model in models
    ]
    if rows:
        print_table(console, ["ID", "stage", "name", "checkpoint", "MB", "sweeps", "settings"], rows)
    console.print(
        f"{len(models)} models, {sum(model.size_bytes for model in models) / 1e9:.2f} GB, in {store}."
    )
