"""`handrail doctor`: checks of a deployed stack that run none of its users' workflows."""

WORKFLOW_NAME = "handrail-doctor"
PROBE_KEY = "doctor"  # in the event of a worker function's direct invocation
