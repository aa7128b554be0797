"""Keyed artifacts on a local disk or S3, and the file formats inside them."""

from rayprh.store.artifact import FORMAT_VERSION, Artifact, ChecksumError, PartitionMetadata
from rayprh.store.cache_keys import compute_cache_key
from rayprh.store.store import Store

__all__ = ["FORMAT_VERSION", "Artifact", "ChecksumError", "PartitionMetadata", "Store", "compute_cache_key"]
