"""The search: its request, study, stages, trials and final race."""
