"""`Refine`: improves a draft in rounds until it converges or is verified."""

from handrail.patterns.refine.flow import Refine
from handrail.patterns.refine.models import Change, Check, Draft, Refined, Review, Round

__all__ = ["Change", "Check", "Draft", "Refine", "Refined", "Review", "Round"]
