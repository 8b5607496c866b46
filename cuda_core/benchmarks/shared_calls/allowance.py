"""What counts as being behind."""


def excess(ours: float, theirs: float) -> float:
    """How far `ours` is past what is allowed, which is 5% or 10 ns behind, as a share of their time."""
    return (ours - max(1.05 * theirs, theirs + 10)) / theirs
