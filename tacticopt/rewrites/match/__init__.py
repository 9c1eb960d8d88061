"""What the graph rewrites share: finding patterns, and replacing nodes."""
