"""Seeds that depend on what a draw is for, and not on when or where it happens."""

import hashlib
import sys


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit hash of `parts`. Unlike adding offsets, hashing keeps (1, 2) apart from (2, 1)."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def reseed_libraries() -> None:
    """Seed NumPy's and torch's global generators afresh, since a forked process has its parent's."""
    for name in ("numpy.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()
