"""Executors on the nodes of a Ray cluster. The nodes need no file system in common."""
