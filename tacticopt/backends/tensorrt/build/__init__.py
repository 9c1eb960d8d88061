"""TensorRT's build half: from an ONNX file and settings to an engine."""
