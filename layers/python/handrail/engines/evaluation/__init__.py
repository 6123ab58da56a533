"""Reruns recorded runs on today's definition, without side effects, and reports what changed."""
