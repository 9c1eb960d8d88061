"""The metrics of detectors, and the decoding of their outputs."""
