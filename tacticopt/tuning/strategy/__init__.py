"""What to build next."""
