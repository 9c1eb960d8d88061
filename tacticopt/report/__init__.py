"""Terminal and HTML views of a record."""
