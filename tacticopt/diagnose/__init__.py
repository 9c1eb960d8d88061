"""What `bench`, `profile`, `verify` and `doctor` do."""
