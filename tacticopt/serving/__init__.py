"""Planning a service: the batch limit, contexts and queue delay for a latency limit."""
