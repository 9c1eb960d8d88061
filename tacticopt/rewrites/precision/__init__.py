"""Converting a model to FP16 or BF16, and finding what it must keep in FP32."""
