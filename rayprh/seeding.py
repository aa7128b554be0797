"""Seeds derived from a namespace and an index, so results do not depend on work partitioning."""

import hashlib


def derive_seed(*names: int | str) -> int:
    """Return a 63-bit seed for a path such as (seed, "collect", episode)."""
    digest = hashlib.sha256("/".join(map(str, names)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
