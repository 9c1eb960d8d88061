"""TensorRT and ONNX Runtime behind one pair of Protocols: a builder and a runtime."""
