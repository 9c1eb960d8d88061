"""Named arrays: checking them, saving them and streaming them."""
