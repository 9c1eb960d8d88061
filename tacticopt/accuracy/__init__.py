"""The accuracy gate, which compares an engine's outputs with the reference outputs."""
