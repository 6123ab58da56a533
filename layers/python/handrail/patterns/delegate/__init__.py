"""`Delegate`: a manager assigns goals to coordinators and reviews their results."""

from handrail.patterns.delegate.actions import GoalsNotMetError
from handrail.patterns.delegate.error_policies import BusinessError, DecisionError, TransientError, cheapest
from handrail.patterns.delegate.flow import Coordinator, Delegate
from handrail.patterns.delegate.models import Assignment, Criterion, Goal, Setback

__all__ = [
    "Assignment",
    "BusinessError",
    "Coordinator",
    "Criterion",
    "DecisionError",
    "Delegate",
    "Goal",
    "GoalsNotMetError",
    "Setback",
    "TransientError",
    "cheapest",
]
