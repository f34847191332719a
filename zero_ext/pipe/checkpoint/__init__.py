"""Saves and loads the checkpoints of a pipeline."""
