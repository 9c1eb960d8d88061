"""`tacticopt rebuild`: decide what is stale, rebuild it, and promote only what is no worse."""
