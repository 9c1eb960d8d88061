"""ONNX Runtime on the host: reference outputs and activation statistics."""
