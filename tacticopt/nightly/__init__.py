"""`tacticopt rebuild`: finds stale engines, rebuilds them, and promotes no regression."""
