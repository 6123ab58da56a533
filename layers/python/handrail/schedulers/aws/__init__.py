"""Schedules the lanes of a run on Step Functions, Lambda and SQS."""
