"""Runs the branches of a fork through EventBridge and SQS."""
