"""Texts as inputs: their tables and columns, their tokens, and their batches."""
