"""Sequence packing: a graph in which several texts of a batch share a row."""
