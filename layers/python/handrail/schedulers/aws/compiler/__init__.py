"""Compiles a plan to Amazon States Language."""
