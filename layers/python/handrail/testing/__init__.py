"""Test workflows without a model or an AWS account.

Put `pytest_plugins = ["handrail.testing.plugin"]` in conftest.py to get the `engine` fixture.
"""

from handrail.clock import skip as skip_time
from handrail.testing.evaluation import assert_no_regressions
from handrail.testing.journals import outline, run_alike
from handrail.testing.models import ScriptedModel, tool_call, use_model

__all__ = [
    "ScriptedModel",
    "assert_no_regressions",
    "outline",
    "run_alike",
    "skip_time",
    "tool_call",
    "use_model",
]
