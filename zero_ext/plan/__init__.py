"""Turns a schedule into a verified program for each rank. Nothing here needs torch."""
