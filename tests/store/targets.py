"""A GPU that entries can be stored for."""

from tacticopt.core.records.request import Target

TARGET = Target("tensorrt", "10.16.1.11", "NVIDIA L4", 58, "Linux", "x86_64", "8.9")
