"""Checkpoints of an engine. docs/checkpoints.md describes their behaviour and their format."""
