"""Turns the calls of a model into rounds, chains and visits, forward and backward."""
