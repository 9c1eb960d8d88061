"""The CUDA drivers, device identity and telemetry."""
