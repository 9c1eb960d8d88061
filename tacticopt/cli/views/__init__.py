"""How the diagnostic commands show their results on a terminal."""
