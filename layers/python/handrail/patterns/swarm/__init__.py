"""`Swarm`: a parallel map over a list of tasks."""
