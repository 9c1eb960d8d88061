"""The stages of a search. Each proposes candidates from the trials so far."""
