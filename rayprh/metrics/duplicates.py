"""Detection of duplicate samples, which inflate neighbor metrics.

Duplicates are each other's neighbors in any representation, and ties between them break by index.
"""

from hashlib import sha256

import numpy as np

_FINGERPRINT_COLUMN_COUNT = 16


def find_distinct_rows(*matrices: np.ndarray) -> np.ndarray:
    """Return the indices of the samples that do not repeat an earlier sample in all of `matrices` (N, D)."""
    # Only the rows with equal fingerprint columns are hashed in full.
    fingerprints = np.hstack([x[:, :: max(1, x.shape[1] // _FINGERPRINT_COLUMN_COUNT)] for x in matrices])
    checksums = (fingerprints * np.random.default_rng(0).uniform(0, 0.01, fingerprints.shape[1])).sum(axis=1)
    _, group_indices, group_sizes = np.unique(checksums, return_inverse=True, return_counts=True)
    is_distinct = np.ones(len(checksums), bool)
    digests: set[bytes] = set()
    for row in np.flatnonzero(group_sizes[group_indices] > 1):
        # Adding 0 converts -0.0 to 0.0.
        digest = sha256(b"".join((x[row] + 0).tobytes() for x in matrices)).digest()
        is_distinct[row] = digest not in digests
        digests.add(digest)
    return np.flatnonzero(is_distinct)
