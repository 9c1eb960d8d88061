"""The command line. Each command's file parses arguments, calls the library and prints."""
