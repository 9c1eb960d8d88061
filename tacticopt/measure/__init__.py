"""Sampling, statistics and races, over any callable that returns times."""
