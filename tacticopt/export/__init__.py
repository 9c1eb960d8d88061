"""Files for other tools: ONNX graphs, plain engines, Triton repositories and shared entries."""
