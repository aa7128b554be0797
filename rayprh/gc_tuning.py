"""Garbage collector settings for rayprh's worker processes and its CLI process."""

import gc

_FULL_COLLECTION_THRESHOLD = 200


def defer_full_collections() -> None:
    """Raise the full-collection threshold. Importing torch and transformers triggers redundant ones."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, _FULL_COLLECTION_THRESHOLD)
