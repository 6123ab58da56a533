"""`Parallel`: queries several sources at once and computes a consensus."""

from handrail.patterns.parallel.flow import Parallel
from handrail.patterns.parallel.models import (
    Consensus,
    Finding,
    LostSource,
    Reading,
    Source,
    Verdict,
    Verification,
)

__all__ = ["Consensus", "Finding", "LostSource", "Parallel", "Reading", "Source", "Verdict", "Verification"]
