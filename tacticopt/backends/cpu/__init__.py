"""The CPU back end: ONNX Runtime."""
