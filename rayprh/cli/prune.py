"""`rayprh prune`."""

from typing import Annotated

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Storage, create_console, resolve_store_location


def prune(
    features: Annotated[
        bool, typer.Option(help="Include encoded features; they are recomputed on demand.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="SWEEP", help="Include this sweep's results and trained models."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete; without this, only list.")] = False,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Free the disk space of results that no sweep uses. Imports and trained models are kept."""
    from rayprh.cli.printing import print_table
    from rayprh.store import Store
    from rayprh.store.pruning import delete_garbage, find_garbage

    store, console = Store(resolve_store_location(storage, output)), create_console()
    garbage = find_garbage(store, features, forget or ())
    if garbage:
        rows = ([item.path, item.label, f"{item.size_bytes / 1e6:,.1f}", item.reason] for item in garbage)
        print_table(console, ["path", "label", "MB", "reason"], rows)
    if delete:
        delete_garbage(store, garbage, forget or ())
    gigabytes = sum(item.size_bytes for item in garbage) / 1e9
    console.print(f"{'Freed' if delete else '--delete would free'} {gigabytes:.2f} GB in {store}.")
