"""The search: its life cycle, loop, trials and final race."""
