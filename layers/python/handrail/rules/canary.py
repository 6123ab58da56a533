"""Sends a stable share of runs to a candidate.

Any router can use this. It records a `CanaryInfo` with its decision, which engines/canary.py reads to
compare the two arms.
"""

from hashlib import sha256

STABLE, CANARY = "stable", "canary"


def choose_arm(run_id: str, canary: str, percent: float) -> str:
    """Return a run's arm, the same in every process. Raising `percent` moves no run out of the canary."""
    draw = int.from_bytes(sha256(f"{canary}\n{run_id}".encode()).digest()[:8]) / 2**64
    return CANARY if draw * 100 < percent else STABLE
