"""Reading, describing, normalizing and writing ONNX graphs and their weights."""
