"""ONNX graph rewrites, their registry, and the pipeline that applies them for a build."""
