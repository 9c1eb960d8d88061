"""How commands show their results on a terminal."""
