"""Benchmarks of models that are cut."""
