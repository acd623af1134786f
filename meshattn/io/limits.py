"""The most that a file may hold. Readers compare a header's claims with these before they allocate."""

POINTS = 50_000_000  # or vertices
FACES = 100_000_000
PIXELS = 8192 * 8192
BYTES = 4 * 2**30  # of a file, and of what it expands to
TEXT_BYTES = 64 * 2**20  # of landmarks, intrinsics and vertex lists
EXPANSION = 200  # of gzip, which shrinks real scans less than tenfold


class LimitError(ValueError):
    """A file is too large, though perhaps sound."""


def require_at_most(count: int, limit: int, things: str) -> None:
    if count < 0:
        raise ValueError(f"it claims {count} {things}")
    if count > limit:
        raise LimitError(f"it claims {count:,} {things}, and the limit is {limit:,}")
