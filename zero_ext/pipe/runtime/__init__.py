"""Runs one rank's program: passes, transfers and failures."""
