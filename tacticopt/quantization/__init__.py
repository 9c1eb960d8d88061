"""Post-training quantization to INT8 and FP8: calibration, equalization and Q/DQ nodes."""
