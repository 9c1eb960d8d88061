"""From a search's options, as typed, to a canonical `Request`."""
