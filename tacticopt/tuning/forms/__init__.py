"""Tactics of our own: the choice of a form for each slow layer."""
