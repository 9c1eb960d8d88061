"""Errors, and the frozen dataclasses that travel between packages."""
