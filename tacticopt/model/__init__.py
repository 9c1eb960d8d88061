"""ONNX models: reading, shapes, inputs, references, accuracy and precision rewrites."""
