"""What a module holds, reads and writes, and whether that is still what was tuned."""
