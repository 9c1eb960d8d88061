"""Python objects as models: each is written once to an ONNX file in the store."""
