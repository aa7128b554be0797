"""`rayprh delete`."""

from typing import Annotated

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Storage, create_console, resolve_store_location


def delete(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="IDs or names from `rayprh list`.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be deleted.")] = False,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Delete trained models, and the stored results computed from them. Run directories are kept."""
    from rayprh.cli.printing import print_table
    from rayprh.store import Store
    from rayprh.store.model_catalog import select_for_deletion

    store, console = Store(resolve_store_location(storage, output)), create_console()
    selected = select_for_deletion(store, models)
    rows = ([item.artifact.directory, item.label, f"{item.size_bytes / 1e6:,.1f}"] for item in selected)
    print_table(console, ["path", "label", "MB"], rows)
    for item in () if dry_run else selected:
        item.delete()
    gigabytes = sum(item.size_bytes for item in selected) / 1e9
    console.print(f"{'Would free' if dry_run else 'Freed'} {gigabytes:.2f} GB in {store}.")
