"""The graph rewrites that a search tries, one for each knob."""
