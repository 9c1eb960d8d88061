"""One file for each command. It parses arguments, calls the library and prints."""
