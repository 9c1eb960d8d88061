"""Keys, entries and names on disk."""
