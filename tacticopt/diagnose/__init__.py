"""The library behind the commands `bench`, `profile`, `verify` and `doctor`."""
